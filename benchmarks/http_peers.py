"""ONNX Runtime behind FastAPI or LitServe, for http_minilm.py. Both take and give what `fuseline serve` does.

python benchmarks/http_peers.py fastapi model.onnx --port 8000 --threads 1 --calls 2
"""

import argparse
import asyncio
from concurrent.futures import ThreadPoolExecutor

import litserve
import numpy as np
import onnxruntime
import orjson
import uvicorn
from fastapi import FastAPI, Request, Response

from http_load import ADDRESS, PATH


def session(path, threads):
    """Idle threads do not spin, since the server and the client need the same cores."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def decoded(message):
    return message["id"], {x["name"]: np.array(x["data"], np.int64).reshape(x["shape"]) for x in message["inputs"]}


def encoded(name, array):
    output = {"name": "last_hidden_state", "datatype": "FP32", "shape": array.shape}
    outputs = [output | {"parameters": {"binary_data_size": array.nbytes}}]
    text = orjson.dumps({"model_name": "model", "model_version": "1", "outputs": outputs, "id": name})
    headers = {"Inference-Header-Content-Length": str(len(text))}
    return Response(text + array.tobytes(), headers=headers, media_type="application/octet-stream")


def fastapi_app(path, threads, calls):
    """One session serves `calls` requests at a time, off the event loop, in order of arrival."""
    app, model, pool = FastAPI(), session(path, threads), ThreadPoolExecutor(calls)

    @app.post(PATH)
    async def infer(request: Request):
        name, inputs = decoded(orjson.loads(await request.body()))
        (hidden,) = await asyncio.get_running_loop().run_in_executor(pool, model.run, None, inputs)
        return encoded(name, hidden)

    @app.get("/health")
    async def health():
        return "ok"

    return app


class Lit(litserve.LitAPI):
    def __init__(self, path, threads, batch):
        super().__init__(max_batch_size=batch, batch_timeout=0.002 * (batch > 1), api_path=PATH)
        self.path, self.threads = path, threads

    def setup(self, device):
        self.model = session(self.path, self.threads)

    def decode_request(self, request):
        return decoded(request)

    def predict(self, given):
        """A batch is padded to its longest request."""
        if self.max_batch_size == 1:
            return given[0], self.model.run(None, given[1])[0]
        lengths = [inputs["input_ids"].shape[1] for _, inputs in given]
        batch = {key: np.zeros((len(given), max(lengths)), np.int64) for key in given[0][1]}
        for row, (_, inputs) in enumerate(given):
            for key, values in inputs.items():
                batch[key][row, : lengths[row]] = values[0]
        (hidden,) = self.model.run(None, batch)
        return [(name, hidden[row : row + 1, : lengths[row]]) for row, (name, _) in enumerate(given)]

    def encode_response(self, output):
        return encoded(*output)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("server", choices=["fastapi", "litserve"])
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--calls", type=int, default=1, help="that run at once")
    parser.add_argument("--threads", type=int, default=1, help="for each call")
    parser.add_argument("--batch", type=int, default=1, help="the most requests in one of LitServe's batches")
    args = parser.parse_args()
    if args.server == "fastapi":
        uvicorn.run(fastapi_app(args.model, args.threads, args.calls), host=ADDRESS, port=args.port, access_log=False)
    else:
        server = litserve.LitServer(Lit(args.model, args.threads, args.batch), "cpu", 1, workers_per_device=args.calls)
        server.run(ADDRESS, args.port, 1, "warning", generate_client_file=False, access_log=False)


if __name__ == "__main__":
    main()
