"""A stand-in for W&B's server on loopback. It has just enough to create and to resume a run."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.histories = {}  # The lines of each run, by its id.
        self.deleted = set()  # The real server answers 409 to these ids, and the client retries.
        self.received = []  # The path and the body of each request.

    def answer_query(self, query, variables):
        project = {"id": "1", "name": "horovod-pretrain", "entity": {"id": "1", "name": "someone"}}
        name = variables.get("name")
        if "RunResumeStatus" in query:
            return {"model": project | {"bucket": self._resume_status(name)}}
        if "UpsertBucket" in query:
            if name:
                self.histories.setdefault(name, [])
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if "CreateRunFiles" in query:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "1", "entity": "someone", "username": "someone"}}

    def _resume_status(self, name):
        if (lines := self.histories.get(name)) is None:
            return None
        return {
            "id": name,
            "name": name,
            "historyLineCount": len(lines),
            "historyTail": json.dumps(lines[-1:]),
            "summaryMetrics": "{}",
            "config": "{}",
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "wandbConfig": '{"t": 1}',
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, answer = self.rfile.read(int(self.headers["Content-Length"])), {}
        body = gzip.decompress(body) if self.headers["Content-Encoding"] else body
        self.server.received.append(f"{self.path} {body.decode(errors='replace')}")
        request = json.loads(body)
        if self.path == "/graphql":
            variables = request.get("variables") or {}
            if "UpsertBucket" in request["query"] and variables.get("name") in self.server.deleted:
                return self.send_error(409, "The run was previously created and deleted")
            answer = {"data": self.server.answer_query(request["query"], variables)}
        elif history := request.get("files", {}).get("wandb-history.jsonl"):
            self.server.histories[self.path.split("/")[-2]] += history["content"]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_GET(self):
        self.server.received.append(self.path)
        self.send_error(404)

    def log_message(self, *_):
        pass


@contextmanager
def running_wandb_server():
    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
