"""What TRL's `VLLMGeneration` sees of vLLM, played by a transformers model. TRL's own code runs as it is."""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest
import torch
import trl
from packaging.version import Version
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from curri_plugins.models.generation.draw import Decoding, distribution
from curri_plugins.models.weights import sharding
from curri_plugins.sampling import vllm
from tests import tiny

BROKEN = "broken"


class Engine:
    """It starts with other weights than any policy's. Like vLLM, it draws from the global generator."""

    def __init__(self, **options):
        with sharding.loading_whole(), torch.random.fork_rng():
            assert not is_deepspeed_zero3_enabled()
            self.model = tiny.model(seed=99).eval()
        self.options, self.syncs, self.responses = options, [], 0
        self.drawn = []
        runner = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=runner))

    @torch.no_grad()
    def load_weights(self, weights):
        for name, value in weights:
            self.model.get_parameter(name).copy_(value)

    def reset_prefix_cache(self):
        self.syncs.append(tiny.weights(self.model))

    def respond(self, prompt, max_tokens, temperature, top_k, top_p, stop_token_ids, **_):
        decoding, tokens, log_probs = Decoding(temperature, top_k or None, None if top_p == 1 else top_p), [], []
        assert len(prompt) + max_tokens <= self.model.config.max_position_embeddings
        while len(tokens) < max_tokens and not (tokens and tokens[-1] in stop_token_ids):
            weights = distribution(tiny.plain_logits(self.model, [*prompt, *tokens])[-1:], decoding)[0]
            tokens.append(int(torch.multinomial(weights, 1)))
            log_probs.append(float((weights[tokens[-1]] / weights.sum()).log()))
        self.responses += 1
        self.drawn.append(tokens)
        return tokens, log_probs


class Colocated(Engine):
    def generate(self, prompts, sampling_params, use_tqdm):
        found = []
        for prompt in prompts:
            tokens, values = self.respond(prompt["prompt_token_ids"], **sampling_params)
            steps = [{t: SimpleNamespace(logprob=v, rank=1)} for t, v in zip(tokens, values, strict=True)]
            found.append(SimpleNamespace(**prompt, outputs=[SimpleNamespace(token_ids=tokens, logprobs=steps)]))
        return found

    @torch.no_grad()
    def sleep(self, level):
        for parameter in self.model.parameters():
            parameter.fill_(torch.nan)

    def wake_up(self, tags):
        pass


class Client(Engine):
    """With randomness of its own, here a function of the request."""

    def init_communicator(self, device):
        pass

    def update_named_params(self, metadata, weights):
        self.load_weights(weights)

    def generate(self, prompts, generation_kwargs, **settings):
        if self.options["base_url"] == BROKEN:
            raise Exception("Request failed: 500")
        with torch.random.fork_rng():
            torch.manual_seed(sum(map(sum, prompts)))
            found = [self.respond(prompt, **generation_kwargs, **settings) for prompt in prompts]
        log_probs = [[[value] for value in values] for _, values in found]
        return {"prompt_ids": prompts, "completion_ids": [ids for ids, _ in found], "logprobs": log_probs}


@contextmanager
def installed():
    """Yields the engines that are started."""
    if Version(trl.__version__).release < (1, 20):
        pytest.skip("the generator 'vllm' needs TRL 1.20")
    from trl.generation import vllm_generation

    started, module = [], ModuleType("vllm")
    module.__spec__ = ModuleSpec("vllm", None)

    def starter(kind):
        return lambda **options: started.append(kind(**options)) or started[-1]

    names = {"LLM": starter(Colocated), "VLLMClient": starter(Client), "SamplingParams": dict}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (names | {"is_vllm_available": lambda min_version=None: not min_version}).items():
            patch.setattr(vllm_generation, name, value, raising=False)
        patch.setattr(vllm_generation, "ensure_master_addr_port", lambda: None)
        patch.setattr(vllm_generation, "os", SimpleNamespace(environ={}))
        patch.setattr(vllm, "_engines", {})
        patch.setitem(sys.modules, "vllm", module)
        yield started


def named(model):
    model.name_or_path = "tiny"
    return model
