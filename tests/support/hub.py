"""A fake Hub behind huggingface_hub's HTTP client, so that its real cache logic runs."""

import hashlib
import re
import shutil
from urllib.parse import unquote

import httpx2 as httpx
from huggingface_hub._tree_cache import _IN_MEMORY_TREE_CACHE

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(/.*)?)?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def _hash(content):
    return hashlib.sha1(content).hexdigest()


class FakeHub:
    """Serves the directories that `get_remote` returns. A revision's commit hashes its files."""

    def __init__(self, root):
        self.root, self.cache = root, root / "hub-cache"
        self.online, self.license, self.requests = True, "cc-by-nc-4.0", []
        self._commits = {}

    def get_remote(self, repo_id, revision=None):
        return self.root / "remote" / repo_id / (revision or "main")

    def create_client(self):
        return httpx.Client(transport=httpx.MockTransport(self._handle), timeout=None)

    def evict(self, pattern):
        """Remove cached files, as if their download had been interrupted."""
        matches = self.cache.glob(f"*/snapshots/*/{pattern}")
        paths = [path for match in matches for path in (match, *match.glob("*")) if path.is_file()]
        assert paths, pattern
        for path in paths:
            path.resolve().unlink()
            path.unlink()

    def remove_trees(self):
        """Leave the cache as `from_pretrained` or an older client would: with no file lists."""
        for directory in self.cache.glob("*/trees"):
            shutil.rmtree(directory)
        _IN_MEMORY_TREE_CACHE.clear()

    def _handle(self, request):
        self.requests.append(request)
        if not self.online:
            raise httpx.ConnectError("no route\nto the host")
        path = unquote(request.url.path)
        if match := _FILE.fullmatch(path):
            return self._serve_file(request, *match.groups())
        if match := _API.fullmatch(path):
            return self._serve_api(*match.groups())
        return httpx.Response(404)

    def _resolve_commit(self, repo_id, revision):
        if revision not in self._commits:
            remote = self.get_remote(repo_id, revision)
            paths = sorted(path for path in remote.rglob("*") if path.is_file())
            files = {path.relative_to(remote).as_posix(): path.read_bytes() for path in paths}
            revision = _hash(repr([(name, _hash(data)) for name, data in files.items()]).encode())
            self._commits[revision] = files
        return revision, self._commits[revision]

    def _serve_file(self, request, repo_id, revision, name):
        commit, files = self._resolve_commit(repo_id, revision)
        headers = {"X-Repo-Commit": commit}
        if name not in files:
            return httpx.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        headers |= {"ETag": _hash(files[name]), "Content-Length": str(len(files[name]))}
        content = files[name] if request.method == "GET" else b""
        return httpx.Response(200, headers=headers, content=content)

    def _serve_api(self, repo_id, endpoint, revision, subfolder):
        commit, files = self._resolve_commit(repo_id, revision)
        if subfolder:
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound"})
        if endpoint == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": _hash(content)}
                for name, content in files.items()
            ]
            return httpx.Response(200, json=tree)
        if endpoint is None and self.license is None:
            return httpx.Response(404)
        info = {"id": repo_id, "sha": commit, "cardData": {"license": self.license}}
        return httpx.Response(200, json=info)
