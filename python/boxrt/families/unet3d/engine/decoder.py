"""The VAE's decoder on the engine's ops. Each frame is a separate batch element."""

from dataclasses import dataclass

import torch
from torch import Tensor

from boxrt.families.unet3d.engine.blocks import Resnet
from boxrt.families.unet3d.engine.lowering import Lowering, Module
from boxrt_kernels import ops
from boxrt_kernels.layers import Conv, GroupNorm, Linear
from boxrt_kernels.op import Runner


@dataclass(frozen=True, eq=False)
class PixelAttention:
    norm: GroupNorm
    project: Linear
    out: Linear

    def __call__(self, run: Runner, x: Tensor) -> Tensor:
        qkv = run(ops.group_norm_linear, x, self.norm, self.project)
        # Always PyTorch: one head as wide as the layer fits no tile of the kernel.
        return run(ops.linear, ops.box_attention.run_torch(qkv, None, x.shape[-1]), self.out, x)


@dataclass(frozen=True, eq=False)
class Decoder:
    mix: Linear
    conv_in: Conv
    layers: tuple[Resnet | PixelAttention | Conv, ...]  # a convolution here doubles the size first
    norm_out: GroupNorm
    conv_out: Conv

    def __call__(self, run: Runner, latents: Tensor) -> Tensor:
        """[frames, channels, h, w] to [frames, 3, height, width], as `AutoencoderKL.decode`."""
        x = ops.linear.run_torch(latents.permute(0, 2, 3, 1)[:, None], self.mix)
        x = run(ops.conv, x.contiguous(), self.conv_in)
        for layer in self.layers:
            if isinstance(layer, Resnet):
                x = layer(run, x, layer.conv1.bias, None)
            elif isinstance(layer, Conv):
                x = run(ops.upsample_conv, x, layer, (2 * x.shape[2], 2 * x.shape[3]))
            else:
                x = layer(run, x)
        return run(ops.norm_conv, x, self.norm_out, self.conv_out)[:, 0].permute(0, 3, 1, 2)


@torch.no_grad()
def lower_decoder(vae: Module, device: torch.device, dtype: torch.dtype) -> Decoder | None:
    """Return None unless the architecture is Stable Diffusion's."""
    config, decoder, lowering = vae.config, vae.decoder, Lowering(device, dtype)
    is_standard = set(config.up_block_types) == {"UpDecoderBlock2D"} and config.act_fn == "silu"
    if not (is_standard and config.use_post_quant_conv):
        return None

    def attention(layer: Module) -> PixelAttention:
        parts = [lowering.linear(part) for part in (layer.to_q, layer.to_k, layer.to_v)]
        qkv = Linear(torch.cat([x.weight for x in parts]), torch.cat([x.bias for x in parts]))
        norm = lowering.group_norm(layer.group_norm)
        return PixelAttention(norm, qkv, lowering.linear(layer.to_out[0]))

    before, after = (lowering.resnet(resnet, None) for resnet in decoder.mid_block.resnets)
    attentions = map(attention, filter(None, decoder.mid_block.attentions))
    layers: list[Resnet | PixelAttention | Conv] = [before, *attentions, after]
    for block in decoder.up_blocks:
        layers += [lowering.resnet(resnet, None) for resnet in block.resnets]
        layers += [lowering.conv(upsampler.conv) for upsampler in block.upsamplers or ()]
    return Decoder(
        lowering.linear(vae.post_quant_conv),
        lowering.conv(decoder.conv_in),
        tuple(layers),
        lowering.group_norm(decoder.conv_norm_out),
        lowering.conv(decoder.conv_out),
    )
