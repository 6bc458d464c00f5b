"""Training runs of the box-search model, on generated images."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import timm
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hrldet_ros
from hrldet_ros import HrldetError
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.config.run_settings import RunSettings
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.evaluation.jobs import EvaluationJob, run_evaluation
from hrldet_ros.io.images import read_image
from hrldet_ros.models.agent import Agent
from hrldet_ros.models.paper_glimpse import BACKBONE_NAME
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.training.data.proposals import ProposalSampler
from hrldet_ros.training.engine.logger import read_log
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.engine.method import METHODS
from hrldet_ros.training.engine.stage_allocation import STAGES, create_spec
from hrldet_ros.training.rl.rewards import Reward
from hrldet_ros.training.run import train_search
from hrldet_ros.training.trainers.agent import train_agent

START = ModelDirectory.find("visdrone")
TRAIN_COMMAND = ("train", "search", "--from", "visdrone", "--survey-size", "320")


@pytest.fixture(autouse=True)
def reduce_batch_size(monkeypatch):
    monkeypatch.setattr("hrldet_ros.training.engine.steps._CPU_BATCH_PIXELS", 4 * 256**2)


def load_model(name):
    return SearchModel.load(ModelDirectory.find(name))


def select_first_images(dataset, count):
    return replace(dataset, samples=dataset.samples[:count])


def test_train_command_writes_a_model_logs_and_curves(run_cli, dataset_directory, tmp_path):
    command = [*TRAIN_COMMAND, dataset_directory, "--out", tmp_path]
    output = run_cli(*command, "--minutes", 0.05)
    assert "10 images with" in output
    assert "left in the run" in output
    assert read_image(tmp_path / "curves.png").std() > 5
    events = EventAccumulator(str(tmp_path / "checkpoints/tensorboard/survey")).Reload()
    logged = [entry["box_loss"] for entry in read_log(tmp_path / "checkpoints/survey.jsonl")]
    assert [event.value for event in events.Scalars("survey/box_loss")] == pytest.approx(logged)
    assert hrldet_ros.load(tmp_path).labels == ("Light", "Heavy")
    job = EvaluationJob(dataset_directory, RunSettings(model=str(tmp_path)))
    scored_count = run_evaluation(job).metrics["frames"]
    assert f"on {scored_count} held-out images" in output
    assert run_evaluation(replace(job, split="train")).metrics["frames"] == 10 > scored_count
    weights = (tmp_path / "model.safetensors").read_bytes()
    assert "finished model" in run_cli(*command, status=2)
    assert (tmp_path / "model.safetensors").read_bytes() == weights


def test_distill_command_changes_only_the_student(run_cli, dataset_directory, tmp_path):
    run_cli("distill", "visdrone", dataset_directory, "--out", tmp_path, "--minutes", 0.01)
    before, after = (load_model(name).state_dict() for name in ("visdrone", tmp_path))
    changed = {name.rsplit(".", 2)[0] for name in before if not before[name].equal(after[name])}
    assert changed == {"agent.student"}


def test_survey_and_glimpse_stages_reduce_the_box_loss(dataset, tmp_path):
    dataset = select_first_images(dataset, 2)
    limits = {"survey": StageLimit(steps=24), "glimpse": StageLimit(steps=40)}
    train_search(dataset, create_spec(dataset, START, 640), tmp_path, limits, START, "cpu")
    for stage in limits:
        losses = [entry["box_loss"] for entry in read_log(tmp_path / f"checkpoints/{stage}.jsonl")]
        assert sum(losses[-5:]) < 0.85 * sum(losses[:5]), stage


def test_agent_stage_increases_the_return(small_dataset, tmp_path):
    torch.manual_seed(0)
    model = SearchModel.load(START)
    model.agent = agent = Agent(model.glimpse.size, model.spec)
    sampler = ProposalSampler(model, read_dataset(small_dataset, "train"), torch.device("cpu"))
    observation, labels, matched = sampler.sample_observations(16, 0.0)

    @torch.no_grad()
    def compute_mean_return():
        trajectories = agent.run_search(model.glimpse, observation, agent.teacher)
        return Reward(shaping=False)(trajectories, labels, matched).sum(1).mean()

    initial_return = compute_mean_return()
    method = replace(METHODS["flight"], batch_size=128, images_per_round=6)
    limit = StageLimit(steps=80)
    train_agent(model, sampler.sample_observations, tmp_path / "agent.pt", limit, method)
    assert compute_mean_return() > initial_return + 0.1


@pytest.mark.parametrize("stage", STAGES)
def test_stage_without_a_decodable_image_raises(stage, dataset, tmp_path):
    samples = []
    for sample in dataset.samples[:2]:
        os.truncate(path := shutil.copyfile(sample.image, tmp_path / sample.image.name), 100)
        samples.append(replace(sample, image=path))
    dataset = replace(dataset, samples=tuple(samples))
    spec = create_spec(dataset, START, 320).with_changes("test", held_out=())
    with pytest.raises(HrldetError, match="none of the 2 training images can be decoded"):
        train_search(dataset, spec, tmp_path / "run", {stage: StageLimit(steps=1)}, START, "cpu")


def test_run_is_not_resumed_on_other_data(dataset, tmp_path):
    spec = create_spec(dataset, START)
    train_search(dataset, spec, tmp_path, {}, START)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(HrldetError, match="unfinished run with other"):
        train_search(select_first_images(dataset, 7), spec, tmp_path, {}, START)


def test_shipped_model_held_out_whole_videos(data_directory):
    dataset = read_dataset(data_directory / "visdrone", "train")
    held_out_videos, training_videos = (
        {sample.image.name[:7] for sample in select(START.spec.held_out).samples}
        for select in (dataset.select_groups, dataset.exclude_groups)
    )
    assert held_out_videos
    assert not held_out_videos & training_videos


def test_run_locks_its_directory_and_resumes_after_sigkill(run_cli, dataset_directory, tmp_path):
    arguments = [*TRAIN_COMMAND, dataset_directory, "--out", tmp_path]
    command = [sys.executable, "-m", "hrldet_ros.cli.main", *arguments, "--minutes", "1"]
    checkpoint = tmp_path / "checkpoints/survey.pt"
    with subprocess.Popen(command) as process:
        try:
            while not checkpoint.exists():
                assert process.poll() is None
                time.sleep(0.05)
            assert "another process" in run_cli(*arguments, status=2)
        finally:
            process.kill()
    step = torch.load(checkpoint)["step"]
    assert "Saved" in run_cli(*arguments, "--minutes", 0.01)
    assert torch.load(checkpoint)["step"] == step > 0  # The stage has used more than its time.


DISTRIBUTED_SCRIPT = """
import sys, torch
from pathlib import Path
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.training import run
from hrldet_ros.training.engine import steps
from hrldet_ros.training.engine.distributed import get_rank
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.engine.stage_allocation import STAGES, create_spec

dataset_directory, output_directory = map(Path, sys.argv[1:])
start, dataset = ModelDirectory.find("visdrone"), read_dataset(dataset_directory, "train")
models, batch_checksums = [], []

class RecordingSampler(run.ProposalSampler):
    def __init__(self, model, *arguments):
        super().__init__(model, *arguments)
        models.append(model)

    def sample_batch(self, *arguments):
        batch_checksums.append((batch := super().sample_batch(*arguments)).proposals.sum().item())
        return batch

run.ProposalSampler, steps._CPU_BATCH_PIXELS = RecordingSampler, 2 * 256**2
run.calibrate_int8 = lambda *_: None  # It is slow, and involves only rank 0.
limits = dict.fromkeys(STAGES, StageLimit(steps=2)) | {"agent": StageLimit(minutes=0.02)}
rank_directory = output_directory / str(get_rank())  # As on machines that share no disk.
run.train_search(dataset, create_spec(dataset, start, 320), rank_directory, limits, start, "cpu")
torch.save((models[0].state_dict(), batch_checksums), output_directory / f"{get_rank()}.pt")
"""


def test_two_ranks_train_identical_weights_from_different_batches(dataset_directory, tmp_path):
    (script := tmp_path / "train_rank.py").write_text(DISTRIBUTED_SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [*torchrun, script, dataset_directory, tmp_path]
    subprocess.run(command, check=True, env=environment, timeout=600)
    weights, checksums = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), strict=True)
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert checksums[0] and not set(checksums[0]) & set(checksums[1])
    assert ModelDirectory.find(tmp_path / "0")
    assert not (tmp_path / "1").exists()


def test_paper_preset_trains_distills_and_detects(small_dataset, tmp_path, monkeypatch):
    dataset = read_dataset(small_dataset, "train")  # With START's classes, to keep its survey.
    create_model, pretrained_names = timm.create_model, []

    def create_model_offline(name, pretrained, **options):
        pretrained_names.extend([name] * pretrained)
        return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", create_model_offline)
    monkeypatch.setattr("hrldet_ros.training.data.proposals.PROPOSALS_PER_IMAGE", 4)
    method = replace(METHODS["paper"], batch_size=8, warm_up_steps=0)
    spec = create_spec(dataset, START, 320, preset="paper").with_changes("test", max_steps=3)
    limits = dict.fromkeys(STAGES[1:], StageLimit(steps=1))
    train_search(dataset, spec, tmp_path, limits, START, "cpu", method=method)
    assert BACKBONE_NAME in pretrained_names
    assert load_model(tmp_path).agent.state_size == 1072
    terms = {"loss", "hjb", "lyapunov", "kl", "entropy", "stop", "hindsight"}
    assert terms <= set(read_log(tmp_path / "checkpoints/agent.jsonl")[0])
    image = read_image(dataset.samples[0].image)
    for policy in ("student", "teacher"):
        detections = hrldet_ros.load(tmp_path, glimpses=2, policy=policy)(image, 0.0)
        assert detections.trace.paths.shape == (2, 4, 4)


def test_run_that_lacks_newer_settings_and_optimizer_options_resumes(dataset, tmp_path):
    spec = create_spec(dataset, START, 320)
    train_search(dataset, spec, tmp_path, {"agent": StageLimit(steps=1)}, START, "cpu")
    (tmp_path / "model.safetensors").unlink()
    run_path, checkpoint_path = tmp_path / "checkpoints/run.json", tmp_path / "checkpoints/agent.pt"
    run, checkpoint = json.loads(run_path.read_text()), torch.load(checkpoint_path)
    del run["parts"], run["settings"]["masking"], run["settings"]["early_stop"]
    del checkpoint["parts"]["aids"], checkpoint["parts"]["aids_optimiser"]  # As in 0.1.0.
    for group in checkpoint["parts"]["optimiser"]["param_groups"]:
        del group["share"]
    run_path.write_text(json.dumps(run))
    torch.save(checkpoint | {"done": False}, checkpoint_path)
    train_search(dataset, spec, tmp_path, {"agent": StageLimit(steps=2)}, START, "cpu")
    assert torch.load(checkpoint_path)["parts"]["optimiser"]["state"][0]["step"] == 2


def test_large_preset_trains_and_exports(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("hrldet_ros.training.engine.steps._CPU_BATCH_PIXELS", 256**2)
    monkeypatch.setattr("hrldet_ros.training.data.proposals.PROPOSALS_PER_IMAGE", 4)
    dataset, limits = (
        select_first_images(dataset, 2),
        dict.fromkeys(STAGES[:-1], StageLimit(steps=1)),
    )
    spec = create_spec(dataset, None, 128, preset="large")
    SearchModel(spec).save(tmp_path / "start")
    start, method = ModelDirectory.find(tmp_path / "start"), METHODS["large"]
    method = replace(method, images_per_round=4)
    train_search(dataset, spec, tmp_path / "run", limits, start, "cpu", method=method)
    before, after = SearchModel.load(start), load_model(tmp_path / "run")
    for name in ("survey.trunk.stem.0.weight", "glimpse.trunk.stem.0.weight"):
        assert not before.get_parameter(name).equal(after.get_parameter(name))
    assert (tmp_path / "run/model.safetensors").stat().st_size < 32e6
    assert hrldet_ros.load(tmp_path / "run", "onnx").labels == dataset.labels


def test_start_model_without_matching_weights_is_refused(dataset, tmp_path):
    with pytest.raises(HrldetError, match="shares no weights with the large preset"):
        train_search(dataset, create_spec(dataset, START, preset="large"), tmp_path, {}, START)
