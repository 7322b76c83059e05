"""The model families that Nexa is tested on, by their `model_type`. A new one takes a row here.

Every family trains as its own class in `transformers`. One without a row takes the plain path: no fast kernels, no
expert parallelism or router losses, and no GGUF.
"""

from typing import NamedTuple

from nexa_ds.config.nexa_section import Model


class Family(NamedTuple):
    """What Nexa needs to know beyond the stock class."""

    title: str
    gguf: str = ""  # llama.cpp's name for it
    upcycles_to: str = ""  # which of Nexa's own architectures can hold it, with experts
    routed_as: str = ""  # the stock class that can route between experts that are added to it
    autoep: str = ""  # for an MoE, DeepSpeed's preset for its layers
    has_plain_experts: bool = False  # it is an MoE that DeepSpeed has no preset for, so its stock module runs them
    own_code: str = ""  # the class that its publisher names in `auto_map`, which `transformers` has taken in

    @property
    def is_dense(self) -> bool:
        return not (self.autoep or self.has_plain_experts)

    @property
    def has_sigmoid_router(self) -> bool:
        return self.autoep == "deepseek_v3"


FAMILIES = {
    "llama": Family("Llama", "llama", upcycles_to="mixtral", routed_as="glm4_moe"),
    "mistral": Family("Mistral", "llama", upcycles_to="mixtral", routed_as="glm4_moe"),
    "ministral": Family("Ministral", "llama", upcycles_to="mixtral", routed_as="glm4_moe"),
    "smollm3": Family("SmolLM3", "smollm3"),
    "qwen2": Family("Qwen2", "qwen2", routed_as="glm4_moe"),
    "qwen3": Family("Qwen3", "qwen3", upcycles_to="qwen3_moe", routed_as="glm4_moe"),
    "gemma3_text": Family("Gemma 3", "gemma3"),
    "phi3": Family("Phi-3", "phi3", own_code="modeling_phi3.Phi3ForCausalLM", routed_as="glm4_moe"),
    "olmo2": Family("OLMo 2", "olmo2"),
    "olmo3": Family("OLMo 3", "olmo2"),
    "granite": Family("Granite", "granite", routed_as="granitemoeshared"),
    "mixtral": Family("Mixtral", "llama", upcycles_to="mixtral", autoep="mixtral"),
    "qwen3_moe": Family("Qwen3-MoE", "qwen3moe", upcycles_to="qwen3_moe", autoep="qwen3_moe"),
    "olmoe": Family("OLMoE", "olmoe", autoep="qwen3_moe"),
    "glm4_moe": Family("GLM-4-MoE", "glm4moe", autoep="deepseek_v3"),
    "granitemoeshared": Family("Granite-MoE", "granitemoe", has_plain_experts=True),
}


def family_of(model_type: str) -> Family:
    return FAMILIES.get(model_type) or Family(model_type)


def is_tested(model: Model) -> bool:
    return model.architecture in FAMILIES
