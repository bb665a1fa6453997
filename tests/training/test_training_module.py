import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import default_collate

from boxrt.data.shapes import ShapesDataset
from boxrt.families.unet3d.checkpoint import Checkpoint
from boxrt.families.unet3d.conditioning import ConditioningInputs
from boxrt.families.unet3d.reference import reference_step
from boxrt.families.unet3d.vae import Vae
from boxrt.training import training_module
from boxrt.training.config import Stage, TrainingConfig
from boxrt.training.examples import TrainingDataset
from boxrt.training.muon import MuonWithAdam
from boxrt.training.training_module import TrainingModule


def sample_batch(source, batch_size=2, **settings):
    stages = [Stage(steps=1, rate=1, warm_up=0, frames=2, soft_share=0, self_tracking=False)]
    config = TrainingConfig(batch_size=batch_size, stages=stages, no_boxes_share=0, **settings)
    dataset = TrainingDataset(ShapesDataset("train", batch_size), source.preprocessor, config)
    return default_collate([dataset[0, index] for index in range(batch_size)])


def test_new_module_is_the_identity(make_source_model):
    source = make_source_model()
    batch = sample_batch(source)
    conditioning = source.conditioning_encoder(
        ConditioningInputs(batch.prompt_ids, boxes=batch.boxes, active=batch.active)
    )
    with_module, without_module = (
        reference_step(source.unet, batch.noise, batch.timestep, inputs)
        for inputs in (conditioning, conditioning._replace(box_tokens=None))
    )
    assert torch.equal(with_module, without_module)


@pytest.mark.parametrize(
    ("prediction_type", "first_frame"), [("epsilon", "noised"), ("v_prediction", "clean")]
)
def test_loss_is_the_squared_error_of_an_oracle_denoiser(
    make_source_model, monkeypatch, prediction_type, first_frame
):
    source = make_source_model(first_frame=first_frame)
    source.scheduler.register_to_config(prediction_type=prediction_type)
    batch = sample_batch(source, first_frame_share=1)
    encode = Vae(source.vae).encode
    clean = torch.stack([torch.stack(list(map(encode, clip)), 1) for clip in batch.frames])
    alpha_cumprod = source.scheduler.alphas_cumprod[batch.timestep].view(-1, 1, 1, 1, 1)
    sqrt_alpha, sigma = alpha_cumprod.sqrt(), (1 - alpha_cumprod).sqrt()

    def oracle_step(unet, noisy, timesteps, conditioning):
        expected = sqrt_alpha * clean + sigma * batch.noise
        if first_frame == "clean":
            expected[:, :, 0] = clean[:, :, 0]
        assert_close(noisy, expected, atol=1e-4, rtol=0)
        target = (
            batch.noise
            if prediction_type == "epsilon"
            else sqrt_alpha * batch.noise - sigma * clean
        )
        return target + torch.tensor([9, error]).view(2, 1, 1)  # the loss excludes frame 0

    monkeypatch.setattr(training_module, "reference_step", oracle_step)
    for error in 0, 2:
        losses = TrainingModule(source, unfreeze_base=False)(batch)
        assert losses.tolist() == pytest.approx([error**2] * 2, abs=1e-4)


def test_gradient_checkpointing_saves_fewer_activations_with_equal_gradients():
    source = Checkpoint.find("shapes").load(torch.float32)
    module, batch = TrainingModule(source, unfreeze_base=False), sample_batch(source)

    def run_backward():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            loss = module(batch).sum()
        activation_count = sum(x.numel() for x in saved if x.grad_fn)
        parameters = list(module.get_trainable_parameters().values())
        return activation_count, torch.autograd.grad(loss, parameters)

    baseline_count, baseline_gradients = run_backward()
    module.enable_gradient_checkpointing()
    checkpointed_count, gradients = run_backward()
    assert checkpointed_count < baseline_count / 5
    assert_close(gradients, baseline_gradients)


def test_muon_matches_torch_muon_for_matrices_and_adam_for_vectors():
    actual = [torch.zeros(24, 8, requires_grad=True), torch.zeros(8, requires_grad=True)]
    expected = [x.detach().clone().requires_grad_() for x in actual]
    optimizers = [
        MuonWithAdam(actual, lr=1),
        torch.optim.Muon(expected[:1], lr=1, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(expected[1:], lr=1),
    ]
    for _ in range(3):
        for parameter, reference in zip(actual, expected, strict=True):
            parameter.grad = torch.randn_like(parameter)
            reference.grad = parameter.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    # `torch.optim.Muon` computes in bfloat16.
    assert (actual[0] - expected[0]).norm() < 0.03 * expected[0].norm()
    assert torch.equal(actual[1], expected[1])
