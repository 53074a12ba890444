"""Serves all-MiniLM-L6-v2 as an OpenAI-compatible embeddings endpoint on a free loopback port, which it prints."""

# mypy: disable-error-code="import-not-found"

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
tokenizer.enable_truncation(256)
tokenizer.no_padding()
model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))


def embed(text: str) -> list[float]:
    ids = numpy.array([tokenizer.encode(text).ids])
    tokens = model.run(None, {"input_ids": ids, "attention_mask": numpy.ones_like(ids), "token_type_ids": 0 * ids})[0]
    return [float(part) for part in tokens[0].mean(axis=0)]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
        data = [{"index": index, "embedding": embed(text)} for index, text in enumerate(texts)]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())


server = HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
