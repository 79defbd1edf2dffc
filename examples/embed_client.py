"""Rank sentences by how close they are to a question, with the server of embed.py. It needs only Python.

python examples/embed_client.py "What do cats eat?"
"""

import argparse
import json
import os
import sys
from http.client import HTTPConnection

SENTENCES = [
    "The train to Lyon leaves at nine.",
    "Kittens are fed on fish and milk.",
    "Interest rates rose again in March.",
    "A compiler turns source text into machine code.",
]


def embeddings(texts, address, port):
    request = {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [len(texts)], "data": texts}]}
    token = os.environ.get("FUSELINE_SERVE_TOKEN")
    connection = HTTPConnection(address, port, timeout=60)
    connection.request(
        "POST", "/v2/models/embed/infer", json.dumps(request), {"Authorization": f"Bearer {token}"} if token else {}
    )
    reply = json.load(connection.getresponse())
    if "error" in reply:
        sys.exit(f"The server says: {reply['error']}")
    (output,) = reply["outputs"]
    rows, width = output["shape"]
    return [output["data"][row * width : (row + 1) * width] for row in range(rows)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("question", nargs="?", default="What do cats eat?")
    parser.add_argument("--address", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    try:
        question, *others = embeddings([args.question, *SENTENCES], args.address, args.port)
    except OSError as error:
        sys.exit(f"No reply from {args.address}:{args.port} ({error}). Run: fuseline serve examples/embed.py:embed")
    scores = [sum(a * b for a, b in zip(question, other, strict=True)) for other in others]
    for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
