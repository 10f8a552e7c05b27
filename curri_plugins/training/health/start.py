"""The model that the run started as, beside the policy."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from curri_plugins.base import files, ranks
from curri_plugins.models.generation.models import Backend, Models
from curri_plugins.models.network import Network
from curri_plugins.models.weights import sharding
from curri_plugins.models.weights.snapshot import Snapshot
from curri_plugins.references.moving import MovingReference
from curri_plugins.training.setup import Setup

START_FILE = "start.safetensors"
_ROUNDING = 2e-3  # The KL between two copies of a model in different precisions.


class StartingModel:
    """The reference, where that is at hand and the same. Otherwise a snapshot; or nothing, if weights are sharded."""

    def __init__(self, setup: Setup, policy: Models, reference: Network | None, moving: MovingReference | None) -> None:
        self._setup, self._moving, self._beside = setup, moving, policy.beside
        self._path = setup.log.folder / START_FILE
        self._snapshot: Snapshot | None = None
        self._is_written = False
        is_comparable = reference and reference.vocabulary_size == Network(setup.model).vocabulary_size
        self.models = self._beside(reference if is_comparable else None)
        self.kind: str | None = None

    def find(self, prompt: Sequence[int]) -> None:
        """In a run that was not watched from its first step, the reference has to be taken on trust."""
        is_resumed = self._setup.state.global_step > 0
        self.kind = "reference" if self.models.reference else None
        if self.kind and not is_resumed:
            with self.at_hand():
                self.kind = "reference" if self.models.kl_on(prompt[-32:]) < _ROUNDING else None
        if self.kind is None and not sharding.is_sharded(self._setup.model):
            self.kind = "snapshot"
            if is_resumed:
                ranks.warn("The run was not watched before, so the health checks compare with the model as it is now.")
        self._open()

    def restore(self, kind: str | None, folder: Path) -> None:
        is_sharded = sharding.is_sharded(self._setup.model)
        is_lost = (kind == "reference" and self.models.reference is None) or (kind == "snapshot" and is_sharded)
        self.kind = None if is_lost else kind
        self._open()
        if self._snapshot:
            self._snapshot.load(folder / START_FILE)
            self._setup.log.write(files.link, folder / START_FILE, self._path)
            self._is_written = True

    @contextmanager
    def at_hand(self, backend: Backend | None = None) -> Iterator[None]:
        """Every rank enters this around its use of `models`."""
        with ExitStack() as stack:
            if self._snapshot:
                stack.enter_context(self._snapshot.on_device())
            elif self._moving and self.kind:
                stack.enter_context(self._moving.at("initial"))
            stack.enter_context(self.models.phase(backend))
            yield

    def large_files(self) -> dict[str, Path]:
        if self._snapshot and not self._is_written:
            self._snapshot.save(self._path)
            self._is_written = True
        return {START_FILE: self._path} if self._snapshot else {}

    def close(self) -> None:
        ranks.gather(None)  # Another node may still be linking it into the last checkpoint.
        if self._setup.log.writes:
            self._path.unlink(missing_ok=True)
        self._snapshot, self.models = None, self._beside(None)

    def _open(self) -> None:
        if self.kind == "snapshot":
            self._snapshot = Snapshot(self._setup.model)
            self.models = self._beside(Network(self._setup.model, self._snapshot.selected))
        elif self.kind is None:
            self.models = self._beside(None)
            ranks.warn(
                "The starting model is out of reach, so its KL is not measured; the other health checks go on. For "
                "it, use a reference that starts as the model does and is not synced or precomputed."
            )
