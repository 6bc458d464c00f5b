"""The box-search model, its files, and the stages that a runtime executes."""

from pathlib import Path

import torch
from torch import Tensor, nn

from hrldet_ros.common.files import write_atomically
from hrldet_ros.config.choices import Policy
from hrldet_ros.config.model_directory import SPEC_FILE, WEIGHTS_FILE, ModelDirectory, ModelSpec
from hrldet_ros.models.agent import Agent
from hrldet_ros.models.glimpse import FlightGlimpse, Glimpse, Observation
from hrldet_ros.models.paper_glimpse import PaperGlimpse
from hrldet_ros.models.planner import Planner
from hrldet_ros.models.region_policy import RegionNetworks
from hrldet_ros.models.storage import load_weights, save_weights
from hrldet_ros.models.survey import Survey, SurveyStage
from hrldet_ros.structures.trace import CENTER, TRIGGER


class SearchModel(nn.Module):
    def __init__(self, spec: ModelSpec, imagenet: bool = False) -> None:
        super().__init__()
        self.spec, class_count = spec, len(spec.labels)
        self.survey = Survey(class_count, spec.preset, imagenet)
        self.glimpse: Glimpse = (
            PaperGlimpse(class_count, imagenet)
            if spec.preset == "paper"
            else FlightGlimpse(class_count, spec.glimpse_side, spec.preset, imagenet)
        )
        self.agent = Agent(self.glimpse.size, spec)
        self.planner = Planner(class_count) if spec.planner else None
        channels = self.survey.trunk.channels[-1]
        self.regions = RegionNetworks(channels) if spec.regions else None
        self.ranges: dict[str, Tensor] = {}
        """By stage, the activation ranges that `runtime.int8` measured."""

    @classmethod
    def load(cls, directory: ModelDirectory) -> "SearchModel":
        model = cls(directory.spec)
        model.ranges = load_weights(model, directory.weights_path)
        return model.eval()

    def save(self, directory: Path) -> None:
        """Write the weights as FP16, and the settings beside them."""
        with write_atomically(directory / SPEC_FILE) as temporary_path:
            temporary_path.write_text(
                self._get_spec().model_dump_json(indent=2) + "\n", encoding="utf-8"
            )
        save_weights(self, directory / WEIGHTS_FILE, self.ranges)

    def copy_for_export(self) -> "SearchModel":
        """A copy on the CPU. Training leaves layers in forms that trace differently."""
        model = SearchModel(self._get_spec())
        model.load_state_dict(self.state_dict())
        return model.eval()

    def create_stages(
        self, policy: Policy, context: nn.Module | None = None
    ) -> tuple[SurveyStage, "SearchStage"]:
        survey = SurveyStage(self.survey, self.planner, context)
        return survey.eval(), SearchStage(self, policy).eval()

    def create_dynamic_stages(self, policy: Policy) -> list[nn.Module]:
        """For frames of any size: survey and search, with a context head and a region policy if
        the model has them."""
        if not self.regions:
            return [*self.create_stages(policy)]
        return [*self.create_stages(policy, self.regions.context), self.regions.policy]

    def _get_spec(self) -> ModelSpec:
        parts = {"int8": bool(self.ranges), "regions": bool(self.regions)}
        return self.spec.model_copy(update=parts)


class SearchStage(nn.Module):
    """Glimpse, search and heads. Boxes are cxcywh in glimpse units."""

    def __init__(self, model: SearchModel, policy: Policy) -> None:
        super().__init__()
        self.glimpse, self.agent, self.policy = model.glimpse, model.agent, policy

    def forward(self, pixels: Tensor, proposals: Tensor) -> tuple[Tensor, ...]:
        """(N, side, side, 3) uint8 and (N, 4) to refined boxes (N, 4), scores (N, classes),
        paths (N, T + 1, 4) and actions (N, T)."""
        return self.search_from_observation(self.glimpse.compute_observation(pixels, proposals))

    def search_from_observation(self, observation: Observation) -> tuple[Tensor, ...]:
        """The part of `forward` that follows the backbone."""
        paths, actions, features = self._run_policy(observation)
        summary, proposals = observation.summary, observation.proposals
        logits, boxes = self.glimpse.run_heads(features, summary, proposals, paths[:, -1])
        return boxes, logits.sigmoid(), paths, actions

    def _run_policy(self, observation: Observation) -> tuple[Tensor, Tensor, Tensor]:
        """The paths, the actions, and the features at the end of each path."""
        if self.policy in ("student", "teacher"):
            encoder = self.agent.get_submodule(self.policy)
            paths, taken, features, *_ = self.agent.run_search(self.glimpse, observation, encoder)
            return paths, taken, features[:, -1]
        maps, _, features, proposals, predicted_boxes, _ = observation
        path, actions = [proposals], []
        for action in (CENTER, TRIGGER) if self.policy == "center" else (TRIGGER,):
            actions.append(torch.full_like(proposals[:, 0], action, dtype=torch.long))
            path.append(self.agent.moves(path[-1], actions[-1], predicted_boxes))
        features = self.glimpse.extract_features(maps, path[-1], features, actions[0] != TRIGGER)
        return torch.stack(path, 1), torch.stack(actions, 1), features
