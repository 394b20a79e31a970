"""The page with 5,000 conversations, one of 2,000 turns: time to open, and idle traffic."""

import time
from datetime import UTC, datetime

from agents.gateway.conversation.store import Transcripts
from agents.gateway.database import Database
from agents.protocol.conversations import Conversation, Speaker, Turn
from tests import browser
from tests.benchmarks.common import fresh_user, show

IDLE_SECONDS = 20


def fill(path):
    store = Transcripts(Database(path))
    speakers = [Speaker(name=name, model=name, persona="a vet") for name in ("big", "little")]
    for number in range(5000):
        fields = {"id": f"{number:08x}", "topic": f"Topic {number}", "goal": 2000}
        store.create(Conversation(created=datetime.now(UTC), speakers=speakers, **fields))
    for index in range(2000):
        name, text = speakers[index % 2].name, f"Turn {index} has **sixty** words. " * 12
        store.append(fields["id"], Turn(index=0, speaker=name, model=name, text=text))
    return fields["id"]


def wait_for(page, words):
    """Playwright's own search by text takes seconds on a page this long."""
    page.wait_for_function("(words) => document.body.innerText.includes(words)", arg=words)


def opened(context, url, words):
    page, began = context.new_page(), time.perf_counter()
    page.goto(url)
    wait_for(page, words)
    return page, round(time.perf_counter() - began, 2)


def idle_traffic(page):
    """Bytes a second in both directions, headers included."""
    finished = []
    page.on("requestfinished", lambda request: finished.append(request))
    page.wait_for_timeout(1000 * IDLE_SECONDS)
    return sum(sum(request.sizes().values()) for request in finished[:]) // IDLE_SECONDS


with fresh_user() as user:
    key = fill(user.home / "transcripts.db")
    with user.serving() as server, browser.chromium() as chromium:
        url, context = server.url.replace("127.0.0.1", "localhost"), chromium.new_context()
        show("the list opens in, s", opened(context, f"{url}/#converse", "Topic 4999")[1])
        long = (context, f"{url}/#converse/{key}", "Turn 1999")
        page, seconds = opened(*long)
        show("2,000 turns open in, s", seconds)
        show("idle, bytes/s", idle_traffic(page))
        tabs = [opened(*long) for _ in range(10)]
        show("ten more tabs open in, s", [seconds for _, seconds in tabs])
        page.get_by_role("textbox", name="Interject").fill("And whales?")
        began = time.perf_counter()
        page.keyboard.press("Enter")
        for tab, _ in tabs:
            wait_for(tab, "And whales?")
        show("a remark shows in all of them after, s", round(time.perf_counter() - began, 2))
