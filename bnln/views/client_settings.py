"""What `connect` prints."""

import json
import shlex
from pathlib import Path
from urllib.parse import quote

from agents.protocol.errors import BnlnError
from agents.terminal import note
from bnln.cluster import Cluster
from bnln.views import screen

# The context that a coding agent needs for its own instructions and tools, and some work.
_AGENTS = {"claude-code": 32_768, "codex": 16_384}
_TEMPLATES = Path(__file__).with_name("clients")


def show_for(name: str, cluster: Cluster, model: str | None) -> None:
    """The settings go to standard output alone, so that they can be redirected or `eval`ed."""
    from jinja2 import Environment, StrictUndefined  # slow to import

    client = cluster.client
    replicas = list({r.model: r for r in client.status(memory=False).replicas}.values())
    chatting = [r for r in replicas if r.may_chat and model in (None, r.model, *r.aliases)]
    if not chatting:
        known = ", ".join(r.model for r in replicas if r.may_chat) or "none"
        raise BnlnError(f"No such model chats. Those that do: {known}.")
    chosen = max(
        chatting,
        key=lambda r: ("tools" in r.capabilities, r.details.size_bytes if r.details else 0),
    )
    if name in _AGENTS and 0 < chosen.context < _AGENTS[name]:
        note(
            f"{name} needs a context of about {_AGENTS[name]:,} tokens, and {chosen.model} has "
            f"{chosen.context:,}. Raise its `context` in the inventory, or if it was trained for "
            "no more, choose another model."
        )
    environment = Environment(undefined=StrictUndefined, trim_blocks=True)
    # A JSON string is a TOML string and a YAML string too.
    environment.filters |= {"shell": shlex.quote, "string": json.dumps}
    template = environment.from_string((_TEMPLATES / f"{name}.j2").read_text())
    settings = template.render(
        url=cluster.urls[0],
        lan_url=(cluster.urls[1:] or cluster.urls)[0],
        key=client.api_key or "none",
        model=chosen,
        models=sorted(replicas, key=lambda r: r is not chosen),
    )
    print(settings.rstrip())


def show(cluster: Cluster, *, as_json: bool) -> None:
    client = cluster.client
    replicas = sorted(client.status(memory=False).replicas, key=lambda r: not r.may_chat)
    models = list(dict.fromkeys(replica.model for replica in replicas))
    # A browser sends a fragment to no server, so the key reaches no log.
    fragment = f"/#key={quote(client.api_key, '')}" if client.api_key else "/"
    # Windows forwards its localhost into WSL.
    page, *lan = (url + fragment for url in cluster.urls)
    page = page.replace("//127.0.0.1:", "//localhost:")
    url, key = f"{cluster.urls[0]}/v1", client.api_key or "none"
    https = cluster.file and cluster.file.https_url
    if as_json:
        links = {"page": page, "lan_pages": lan, "https_url": https}
        screen.print_json(links | {"base_url": url, "api_key": client.api_key, "models": models})
        return
    asked = {"model": [*models, "MODEL"][0], "messages": [{"role": "user", "content": "Hello"}]}
    phone = "\n  ".join(lan) or (
        ("`serve --local` answers this machine alone. " if cluster.folder else "")
        + "Set lan = true in [cluster], and provision the head."
    )
    print(f"""\
The web page, signed in
  {page}

From a phone or another computer at home
  {phone}

Any OpenAI client
  export OPENAI_BASE_URL={shlex.quote(url)}
  export OPENAI_API_KEY={shlex.quote(key)}
  # models: {", ".join(models)}

curl
  curl {shlex.quote(f"{url}/chat/completions")} \\
    -H {shlex.quote(f"Authorization: Bearer {key}")} \\
    -H 'Content-Type: application/json' \\
    -d {shlex.quote(json.dumps(asked))}

Python
  from openai import OpenAI
  client = OpenAI(base_url={url!r}, api_key={key!r})
  reply = client.chat.completions.create(model={asked["model"]!r}, messages={asked["messages"]!r})
  print(reply.choices[0].message.content)

Other clients
  bnln connect claude-code | codex | continue | home-assistant | llm | ollama | open-webui""")
    if https:
        print(f"\nEncrypted, for a client that trusts `bnln connect --authority`\n  {https}/v1")
