"""The source model: diffusers' and transformers' own modules, plus any adapter."""

from collections.abc import Callable
from dataclasses import dataclass

from diffusers import AutoencoderKL, DDIMScheduler, I2VGenXLUNet, UNet3DConditionModel
from torch import Tensor, nn
from transformers import CLIPTextModel, CLIPTokenizer

from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.families.unet3d.adapters import AdapterEncoder
from boxrt.families.unet3d.conditioning import ConditioningEncoder
from boxrt.families.unet3d.engine import lower
from boxrt.families.unet3d.engine.backend import EngineBackend
from boxrt.families.unet3d.engine.decoder import lower_decoder
from boxrt.families.unet3d.factory import create_backend, create_decoder
from boxrt.families.unet3d.image_input import ImageEncoder
from boxrt.families.unet3d.preprocessor import UNetPreprocessor, create_descriptor
from boxrt.families.unet3d.runner import UNetRunner
from boxrt.families.unet3d.tokenizer import PromptTokenizer
from boxrt.families.unet3d.vae import Vae
from boxrt.generation_config import GenerationConfig
from boxrt.hub.descriptor import LatentGeometry
from boxrt.sampling.runner import ModelRunner
from boxrt_kernels.op import Runner


@dataclass(frozen=True)
class SourceModel:
    name: str
    unet: UNet3DConditionModel | I2VGenXLUNet  # with box layers if there is a box encoder
    box_encoder: AdapterEncoder | None
    vae: AutoencoderKL
    text_encoder: CLIPTextModel
    tokenizer: CLIPTokenizer
    scheduler: DDIMScheduler
    defaults: GenerationConfig
    image_encoder: ImageEncoder | None = None  # I2VGen-XL only

    @property
    def networks(self) -> dict[str, nn.Module]:
        return {name: part for name, part in vars(self).items() if isinstance(part, nn.Module)}

    @property
    def conditioning_encoder(self) -> ConditioningEncoder:
        vae = Vae(self.vae)
        return ConditioningEncoder(self.text_encoder, vae, self.box_encoder, self.image_encoder)

    @property
    def preprocessor(self) -> UNetPreprocessor:
        control = self.box_encoder.config if self.box_encoder else None
        descriptor = create_descriptor(
            self.name,
            self.defaults,
            LatentGeometry(self.vae.config.latent_channels, Vae(self.vae).scale),
            control,
            requires_first_frame=self.image_encoder is not None,
        )
        max_positions = self.text_encoder.config.max_position_embeddings
        length = min(self.tokenizer.model_max_length, max_positions)
        tokenizer = PromptTokenizer(self.tokenizer, length)
        return UNetPreprocessor(descriptor, tokenizer, self.scheduler, control)

    def create_runner(self, runtime_config: RuntimeConfig) -> UNetRunner:
        backend = create_backend(self.unet, runtime_config)
        decoder = create_decoder(self.vae, runtime_config) if backend.name == "triton" else None
        return UNetRunner(self, backend, runtime_config, decoder)

    def create_tuning_workload(
        self,
        runtime_config: RuntimeConfig,
        latents: Tensor,
        run_steps: Callable[[ModelRunner], None],
    ) -> Callable[[Runner], None]:
        device, dtype = runtime_config.device, runtime_config.dtype
        engine, decoder = lower(self.unet, device, dtype), lower_decoder(self.vae, device, dtype)
        chunk = latents[:, : Vae(self.vae).compute_chunk_size(latents)].transpose(0, 1)

        def run_workload(run: Runner) -> None:
            if decoder is not None:
                decoder(run, chunk.to(device, dtype))
            run_steps(UNetRunner(self, EngineBackend.eager("triton", engine, run), runtime_config))

        return run_workload
