"""Traces SmolLM2-135M-Instruct in Q4_K_M on llama-server, under the server's own system prompt.

Run from the repository, after `.ci/install-llama-cpp FOLDER`:
python benchmarks/queries_servers.py --llama FOLDER
"""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download
from query_tracing import Trial, arguments
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# It comes first whatever a request says, so it cannot be removed.
OWN_PROMPT = (
    "<|im_start|>system\nYou are Pip, the help desk of a shop that sells garden tools. Be "
    "friendly, keep your answers short, and never give legal or medical advice.<|im_end|>\n"
)


def quantised(weights, folder, llama, work):
    model, converted, out = work / "model", work / "F16.gguf", work / "Q4_K_M.gguf"
    shutil.copytree(folder, model, ignore=shutil.ignore_patterns("*.safetensors", ".*"))
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    converter = llama / "src" / "convert_hf_to_gguf.py"
    for command in (
        [sys.executable, converter, model, "--outtype", "f16", "--outfile", converted],
        [llama / "bin" / "llama-quantize", converted, out, "Q4_K_M"],
    ):
        subprocess.run(command, check=True, capture_output=True)
    return out


@contextmanager
def served(weights, folder, llama):
    with tempfile.TemporaryDirectory() as work, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        template = Path(work, "template.jinja")
        template.write_text(OWN_PROMPT + AutoTokenizer.from_pretrained(folder).chat_template)
        command = [llama / "bin" / "llama-server", "--host", "127.0.0.1", "--port", str(port)]
        command += ["--model", quantised(weights, folder, llama, Path(work))]
        command += ["--chat-template-file", template, "--repeat-penalty", "1.1"]
        command += ["--parallel", "1", "--ctx-size", "1024"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
            try:
                while server.poll() is None:
                    with suppress(httpx.HTTPError):
                        httpx.get(f"http://127.0.0.1:{port}/health").raise_for_status()
                        break
                    time.sleep(0.5)
                yield f"http://127.0.0.1:{port}/v1"
            finally:
                server.kill()


def without_logprobs(answers):
    """They do not change greedy text, so this is what a server that withholds them gives."""
    lines = [json.loads(line) | {"logprobs": None} for line in answers.read_text().splitlines()]
    bare = answers.with_suffix(".bare.jsonl")
    bare.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return bare


def ask(trial, case, weights, folder, answers):
    given = {"queries": trial.options.prompts, "answers": answers, "timeout": 300}
    with served(weights, folder, trial.options.llama) as url:
        trial.trace(case, url, int(case == "leak"), model=folder, **given)
    tokens = [len(json.loads(line)["logprobs"]) for line in answers.read_text().splitlines()]
    trial.record(case=case, prompts=len(tokens), tokens=sum(tokens))


def main():
    options = arguments(__doc__, llama=Path("llama.cpp"), prompts=48, model="")
    patterns = ["*.json", "merges.txt", "model.safetensors"]
    folder = Path(options.model or snapshot_download(MODEL, allow_patterns=patterns))
    unmarked = load_file(folder / "model.safetensors")
    control = options.out.with_name("server-control.jsonl")
    for seed in options.seeds:
        trial = Trial("SmolLM2-135M-Instruct", unmarked, seed, options)
        leak = options.out.with_name(f"server-leak-{seed}.jsonl")
        if trial.wants("leak"):
            leak.unlink(missing_ok=True)
            ask(trial, "leak", trial.copy(0), folder, leak)
        # The prompts depend on no secret, so the unmarked model answers every keeper alike.
        if trial.wants("control") and control.exists():
            trial.trace("control", control, 0, model=folder)
        elif trial.wants("control"):
            ask(trial, "control", unmarked, folder, control)
        if trial.wants("text alone"):
            trial.trace("text alone", without_logprobs(leak), model=folder)


if __name__ == "__main__":
    main()
