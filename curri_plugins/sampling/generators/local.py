"""The built-in engine."""

from collections.abc import Sequence

from curri_plugins.plugins.protocols import GenerationContext, GenerationRequest, Sample


class Local:
    """The built-in engine."""

    sampling_backend = None

    def __call__(self, requests: Sequence[GenerationRequest], context: GenerationContext) -> list[Sample]:
        return context.sample_locally(requests)
