"""What the routes need of one model."""

from shardline.fleet.fleet import Fleet
from shardline.gateway.generation.constraints import Constraints
from shardline.gateway.generation.infill import InfillLayout
from shardline.gateway.generation.prepare import Preparer
from shardline.gateway.generation.run import Generator
from shardline.gateway.generation.uses import Uses
from shardline.gateway.metrics.requests import RequestMetrics
from shardline.gateway.pictures.geometry import Geometry
from shardline.gateway.pictures.sight import Sight
from shardline.gateway.settings import ApiSettings
from shardline.gateway.text.album import Album
from shardline.gateway.text.model import TextModel
from shardline.model.checkpoint import Checkpoint


class Service:
    def __init__(
        self,
        settings: ApiSettings,
        checkpoint: Checkpoint,
        text: TextModel,
        constraints: Constraints,
        fleet: Fleet,
        metrics: RequestMetrics,
        geometry: Geometry | None = None,
    ) -> None:
        self.settings = settings
        self.checkpoint = checkpoint
        self.text = text
        self.constraints = constraints
        self.fleet = fleet
        self.model_name = settings.model_name(checkpoint.path)
        self.uses = Uses(settings, checkpoint, text.tokenizer)
        self._sight = Sight(settings.pictures, geometry, text.tokenizer) if geometry else None
        self.has_projector = True  # unless its plan has no room for it
        infill = InfillLayout(checkpoint, text.tokenizer, settings.spm_infill)
        self.preparer = Preparer(text, constraints, settings, self.uses, infill, self._sight)
        self.generator = Generator(fleet, text.tokenizer, metrics)

    @property
    def sight(self) -> Sight | None:
        return self._sight if self.has_projector else None

    def album(self) -> Album | None:
        """For the pictures of one request, if the model takes any."""
        return self.sight.album() if self.sight else None
