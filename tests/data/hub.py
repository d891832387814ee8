"""As much of the Hugging Face hub as its client needs to read files, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REVISION = "a" * 40


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), "X_Repo_Commit": REVISION, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body * (self.command != "HEAD"))

    def answer(self):
        path = unquote(urlsplit(self.path).path)
        asked = re.fullmatch(r"(/api)?(?:/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?", path)
        if not asked or not (repository := self.server.root / asked[2]).is_dir():
            return self.reply(404, X_Error_Code="RepoNotFound")
        names = sorted(each.relative_to(repository).as_posix() for each in repository.rglob("*"))

        def entry(name):
            kind = "directory" if (repository / name).is_dir() else "file"
            return {"type": kind, "path": name, "size": (repository / name).stat().st_size, "oid": _oid(name)}

        match asked[3]:
            case "resolve" if asked[4] in self.server.broken:
                return self.reply(403)
            case "resolve" if asked[4] in names:
                return self.send_file(repository / asked[4])
            case "tree" if not asked[4] or asked[4] in names:
                is_deep = "recursive=true" in self.path.lower()
                under = [name for name in names if name.startswith(f"{asked[4]}/".lstrip("/"))]
                found = [entry(name) for name in under if is_deep or name.rpartition("/")[0] == asked[4]]
            case "paths-info":
                wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
                found = [entry(name) for name in wanted if name in names]
            case None | "revision":
                found = {"id": asked[2], "sha": REVISION, "siblings": [{"rfilename": name} for name in names]}
            case _:
                return self.reply(404, **{} if self.server.is_mirror else {"X_Error_Code": "EntryNotFound"})
        return self.reply(200, json.dumps(found).encode(), Content_Type="application/json")

    def send_file(self, file):
        content, etag = file.read_bytes(), _oid(str(file))
        if self.command == "GET":
            self.server.read.add(file.name)
        if part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(part[1]), min(len(content), int(part[2] or len(content)) + 1)
            return self.reply(206, content[start:end], Content_Range=f"bytes {start}-{end - 1}/{len(content)}")
        return self.reply(200, content, ETag=etag)

    do_GET = do_HEAD = do_POST = answer


def _oid(name):
    return hashlib.sha1(name.encode()).hexdigest()


@contextmanager
def open_hub(root, monkeypatch):
    """`root/owner/name` is a repository. The server's `read` names the files that were fetched."""
    import datasets
    from huggingface_hub import HfFileSystem, constants, hf_api

    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root, server.read, server.broken, server.is_mirror = root, set(), set(), False
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            constants: {
                "ENDPOINT": url,
                "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
                "HF_HUB_CACHE": str(root / ".hub"),
                "HF_HUB_OFFLINE": False,
                "HF_HUB_DISABLE_TELEMETRY": True,
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            },
            hf_api.api: {"endpoint": url},
            datasets.config: {
                "HF_ENDPOINT": url,
                "HF_DATASETS_CACHE": root / ".datasets",
                "HF_HUB_OFFLINE": False,
                # These two would call other hosts.
                "HF_UPDATE_DOWNLOAD_COUNTS": False,
                "USE_PARQUET_EXPORT": False,
            },
        }
        for owner, values in settings.items():
            for name, value in values.items():
                monkeypatch.setattr(owner, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
            HfFileSystem.clear_instance_cache()
