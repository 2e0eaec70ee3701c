"""A stand-in for the Hugging Face Hub, which answers huggingface_hub's client with no socket."""

import hashlib
import re
from contextlib import contextmanager

import pytest

from tests.helpers.extras import import_or_skip

COMMITS = {"main": "a" * 40, "old": "b" * 40}


class Hub:
    """The repository `owner/name`: for each branch of `COMMITS`, the contents of its files."""

    def __init__(self):
        self.branches = {branch: {} for branch in COMMITS}
        self.downloads, self.requests = [], 0

    def add(self, folder, branch="main"):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.branches[branch] |= {x.relative_to(folder).as_posix(): x.read_bytes() for x in files}

    def answer(self, request):
        response = import_or_skip("httpx2").Response
        self.requests += 1
        route = r"(?:/api/models)?/owner/name(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(route, request.url.path)):
            return response(404, headers={"X-Error-Code": "RepoNotFound"})
        kind, revision, name = match.groups()
        branch = next((b for b, sha in COMMITS.items() if (revision or "main") in (b, sha)), None)
        if branch is None:
            return response(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = self.branches[branch]
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": ids[n]} for n in files
            ]
            return response(200, json=tree)
        if kind != "resolve":
            return response(200, json={"id": "owner/name", "sha": COMMITS[branch]})
        self.downloads += [name] * (request.method == "GET")
        headers = {"X-Repo-Commit": COMMITS[branch], "ETag": f'"{ids[name]}"'}
        return response(200, headers=headers, content=files[name])


@contextmanager
def mocked_hub(cache):
    library, httpx, hub = import_or_skip("huggingface_hub"), import_or_skip("httpx2"), Hub()
    http = import_or_skip("huggingface_hub.utils._http")
    client = httpx.Client(
        transport=httpx.MockTransport(hub.answer),
        event_hooks={"request": [http.hf_request_event_hook]},  # It enforces offline mode.
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library.constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(library.constants, "HF_HUB_OFFLINE", False)
        patch.setattr(library.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        library.set_client_factory(lambda: client)
        try:
            yield hub
        finally:
            library.set_client_factory(http.default_client_factory)
