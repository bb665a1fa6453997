"""Registry names and downloads: against a fake Hub, and once against the real one."""

import json
import shutil
from functools import partial
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from diffusers.image_processor import VaeImageProcessor
from PIL import Image
from tqdm import tqdm

import boxrt
from annotation import tiny_models
from boxrt import BoxrtError, ModelError
from boxrt.annotation.captioner import Captioner
from boxrt.backends.stored_network import StoredNetwork
from boxrt.evaluation.quality import ClipSimilarity
from boxrt.families.unet3d.checkpoint import Checkpoint
from boxrt.families.unet3d.lora import Lora
from boxrt.families.unet3d.vae import Vae
from boxrt.generation_config import GenerationConfig
from boxrt.hub.registry import BUNDLED, LORAS, MODELS
from boxrt.hub.repository import Repository
from boxrt.hub.weights import select_weights
from boxrt.perception.detectors import load_detector
from boxrt.perception.trackers import MaskTracker
from fidelity import compute_psnr
from support.layouts import (
    PROMPT,
    SMALL_VIDEO,
    TRACKS,
    save_control,
    save_i2vgen,
    save_lora,
    save_lvd,
    save_plain,
)

LVD_NEGATIVE_PROMPT = "dull, gray, unrealistic, colorless, blurry, low-quality, weird, abrupt"


def publish_model(hub, name, save):
    return save(hub.get_remote(MODELS[name].repository, MODELS[name].revision))


def touch_copy(source, destination):
    Path(destination).touch()


def load_on_cpu(*args, **kwargs):
    return boxrt.load(*args, device="cpu", **kwargs)


def generate_frames(runtime):
    return runtime.generate(PROMPT, TRACKS, seed=0, **SMALL_VIDEO).frames


def cache_shapes(hub):
    shutil.copytree(BUNDLED["shapes"], hub.get_remote("owner/name"))
    repository = Repository.find("owner/name")
    repository.fetch(repository.files)


@pytest.fixture(scope="module")
def shapes_frames(shapes):
    return generate_frames(shapes)


@pytest.mark.parametrize(
    ("name", "save", "method", "defaults"),
    [
        ("modelscope-lvd", save_lvd, "adapter", (256, 256, 16, "dpmsolver++", 40)),
        ("modelscope", save_plain, "phrase", (256, 256, 16, "ddim", 50)),
        ("zeroscope-lvd", save_lvd, "adapter", (576, 320, 24, "dpmsolver++", 40)),
        ("zeroscope", save_plain, "phrase", (576, 320, 24, "dpmsolver++", 40)),
        ("i2vgen-xl", save_i2vgen, "phrase", (1280, 704, 16, "ddim", 50)),
    ],
)
def test_registry_name_loads_its_weights_and_defaults(hub, name, save, method, defaults):
    publish_model(hub, name, save)
    runtime = load_on_cpu(name)
    fields = "width", "height", "num_frames", "sampler", "num_inference_steps"
    assert tuple(getattr(runtime.defaults, field) for field in fields) == defaults
    assert runtime.defaults.negative_prompt == (LVD_NEGATIVE_PROMPT if save is save_lvd else "")
    image = Image.new("RGB", (24, 16))
    assert runtime.generate(PROMPT, TRACKS, image, **SMALL_VIDEO).control == method


def test_default_model_uses_its_adapter_and_announces_its_first_download(hub, capsys):
    remote = publish_model(hub, "modelscope-lvd", save_lvd).directory
    capsys.readouterr()
    video = boxrt.generate(PROMPT, [TRACKS[0].keys], device="cpu", **SMALL_VIDEO)
    assert video.control == "adapter"
    (notice,) = [line for line in capsys.readouterr().err.splitlines() if "Licence" in line]
    size = tqdm.format_sizeof(sum(x.stat().st_size for x in remote.rglob("*.safetensors")), "B")
    assert f"longlian/text-to-video-lvd-ms: {size}. Licence: cc-by-nc-4.0." in notice
    assert "non-commercial" in notice
    load_on_cpu()
    assert capsys.readouterr().err == ""


def test_unreadable_model_card_does_not_stop_a_download(hub, capsys):
    publish_model(hub, "modelscope", save_plain)
    hub.license = None
    assert load_on_cpu("modelscope").model == "modelscope"
    assert "Licence: see the model's page. ModelScope is for non-comm" in capsys.readouterr().err


def test_code_in_a_registered_repository_is_not_downloaded(hub):
    directory = publish_model(hub, "zeroscope-lvd", save_lvd).directory
    (directory / "unet/own_unet.py").write_text("raise SystemExit")
    index = json.loads((directory / "model_index.json").read_text()) | {"unet": ["own_unet", "Own"]}
    (directory / "model_index.json").write_text(json.dumps(index))
    assert load_on_cpu("zeroscope-lvd").backend == "torch"
    assert not list(hub.cache.rglob("*.py"))
    with pytest.raises(ModelError, match="never runs code"):
        load_on_cpu(MODELS["zeroscope-lvd"].repository)


def test_lora_loads_by_name_or_by_repository_subdirectory(hub):
    base = publish_model(hub, "modelscope", save_plain)
    save_lora(
        base.unet, hub.get_remote("yhzhai/mcm") / "modelscopet2v-laion", target_modules=["to_v"]
    )
    named = load_on_cpu("modelscope", lora="mcm-laion")
    assert (named.defaults.sampler, named.defaults.num_inference_steps) == ("lcm", 4)
    by_path = load_on_cpu("modelscope", lora="yhzhai/mcm/modelscopet2v-laion")
    options = SMALL_VIDEO | {"seed": 0, "sampler": "lcm", "guidance_scale": 1}
    assert np.array_equal(
        generate_frames(named), by_path.generate(PROMPT, TRACKS, **options).frames
    )
    with pytest.raises(ModelError, match="one of its directories, such as modelscopet2v-laion"):
        load_on_cpu("modelscope", lora="yhzhai/mcm")
    hub.online = False
    assert np.array_equal(
        generate_frames(load_on_cpu("modelscope", lora="mcm-laion")), generate_frames(named)
    )


def test_lora_file_is_selected_by_hub_path_and_then_found_offline(hub):
    (remote := hub.get_remote("owner/name") / "styles").mkdir(parents=True)
    for name in "ab":
        (remote / f"{name}.safetensors").write_text(name)
    for hub.online in True, False:
        lora = Lora.find("owner/name/styles/b.safetensors", None)
        assert (lora.repository.fetch([lora.weights]) / lora.weights).read_text() == "b"


def test_model_index_with_a_null_library_loads(model_directory):
    index = json.loads((path := model_directory / "model_index.json").read_text())
    path.write_text(json.dumps(index | {"unet": [None, "UNet3DConditionModel"]}))
    assert Checkpoint.find(model_directory).load(torch.float32).box_encoder is not None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("{}", "it lists no U-Net"),
        ('{"unet": [null, null]}', "it lists no U-Net"),
        ('{"unet": ', "it is not JSON"),
        ("[]", "it is not a JSON object"),
    ],
)
def test_corrupt_model_index_error_names_the_file_and_the_fix(hub, content, cause):
    remote = shutil.copytree(
        BUNDLED["shapes"], hub.get_remote("owner/name"), copy_function=touch_copy
    )
    (remote / "model_index.json").write_text(content)
    with pytest.raises(ModelError, match=rf"model_index\.json .*: {cause}.*download it again$"):
        load_on_cpu(remote)
    with pytest.raises(ModelError, match=r"hf download owner/name model_index\.json .*--force"):
        load_on_cpu("owner/name")


def test_every_registry_entry_is_valid_and_documented():
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    for name, entry in (MODELS | LORAS).items():
        GenerationConfig.model_validate(entry.defaults)
        assert f"`{name}`" in manual


def test_only_required_files_are_downloaded_and_then_load_offline(hub, shapes_frames):
    remote = shutil.copytree(BUNDLED["shapes"], hub.get_remote("owner/name"))
    for extra in (
        "unet/diffusion_pytorch_model.bin",
        "vae/diffusion_pytorch_model.fp16.safetensors",
        "pipeline.py",
    ):
        (remote / extra).write_text("unused")
    assert np.array_equal(generate_frames(load_on_cpu("owner/name")), shapes_frames)
    assert (
        Repository.find(next(hub.cache.glob("*/snapshots/*"))).files
        == Repository.find("shapes").files
    )
    hub.online = False
    assert np.array_equal(generate_frames(load_on_cpu("owner/name")), shapes_frames)


@pytest.mark.parametrize("name", ["owner/name", "modelscope-lvd"])
def test_unreachable_hub_error_suggests_the_bundled_model(hub, name):
    hub.online = False
    with pytest.raises(ModelError, match=r"^.*no route to the host.*'shapes' needs no download.$"):
        load_on_cpu(name)
    (request,) = [x for x in hub.requests if "/models/" in x.url.path]  # no retries
    assert request.extensions["timeout"]["read"] <= 30


@pytest.mark.parametrize("has_tree", [True, False])
def test_cached_model_adapter_and_lora_load_with_no_request(hub, has_tree):
    base = publish_model(hub, "modelscope", save_plain)
    save_lora(
        base.unet, hub.get_remote("yhzhai/mcm") / "modelscopet2v-laion", target_modules=["to_v"]
    )
    hub.get_remote("owner/module").mkdir(parents=True)
    save_control(base.unet, hub.get_remote("owner/module"))
    load_all = partial(load_on_cpu, "modelscope", adapter="owner/module", lora="mcm-laion")
    expected = generate_frames(load_all())
    if not has_tree:
        hub.remove_trees()
    hub.requests.clear()
    assert np.array_equal(generate_frames(load_all()), expected)
    assert hub.requests == []


def test_model_cached_by_another_tool_never_waits_long_for_an_unreachable_hub(hub):
    cache_shapes(hub)
    hub.remove_trees()
    hub.online = False
    hub.requests.clear()
    base = Checkpoint.find("owner/name").base
    assert (base.is_local(Repository.find("shapes").files), hub.requests) == (True, [])
    hub.evict("boxrt.json")
    base = Checkpoint.find("owner/name").base
    assert base.is_local(base.files)
    assert [request.extensions["timeout"]["read"] for request in hub.requests] == [2]


@pytest.mark.parametrize(
    ("missing", "has_tree"),
    [
        ("boxrt.json", True),
        ("boximator/*", True),
        ("tokenizer/tokenizer_config.json", True),
        ("unet/*.safetensors", True),
        ("box*", False),  # boxrt.json and the control module, which diffusers does not download
        ("unet/*.safetensors", False),
        ("boximator/model.safetensors", False),
        ("tokenizer/tokenizer.json", False),
    ],
)
def test_partial_download_is_completed(hub, shapes_frames, missing, has_tree):
    cache_shapes(hub)
    hub.evict(missing)
    if not has_tree:
        hub.remove_trees()
    assert np.array_equal(generate_frames(load_on_cpu("owner/name")), shapes_frames)
    assert Repository.find(next(hub.cache.glob("*/snapshots/*"))).files == (
        Repository.find("shapes").files
    )


@pytest.mark.parametrize("missing", ["unet/*-00001-of-*", "unet/*.index.json"])
def test_partial_sharded_download_without_a_tree_is_completed(hub, missing):
    publish_model(hub, "modelscope-lvd", partial(save_lvd, max_shard_size="1MB"))
    expected = generate_frames(load_on_cpu())
    hub.evict(missing)
    hub.remove_trees()
    assert np.array_equal(generate_frames(load_on_cpu()), expected)


def test_partial_download_is_completed_from_the_cached_commit(hub, shapes):
    remote = shutil.copytree(BUNDLED["shapes"], hub.get_remote("owner/name"))
    load_on_cpu("owner/name")
    hub.evict("boxrt.json")
    (remote / "boxrt.json").write_text("{}")
    assert load_on_cpu("owner/name").defaults == shapes.defaults


def test_huge_etag_timeout_is_clamped_to_what_a_selector_accepts(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    shutil.copytree(BUNDLED["shapes"], hub.get_remote("owner/name"))
    Repository.find("owner/name").fetch(["boxrt.json"])
    (request,) = [x for x in hub.requests if x.method == "HEAD"]
    assert request.extensions["timeout"]["connect"] * 1000 < 2**31


def test_cached_weights_of_another_precision_need_no_request(hub):
    remote = shutil.copytree(BUNDLED["shapes"], hub.get_remote("owner/name"))
    weights = remote / "unet/diffusion_pytorch_model.safetensors"
    shutil.copy(weights, weights.with_suffix(".fp16.safetensors"))
    load_on_cpu("owner/name", dtype="float16")
    hub.requests.clear()
    assert (load_on_cpu("owner/name").dtype, hub.requests) == (torch.float32, [])


@pytest.mark.parametrize(
    ("save", "load_model", "partial_files"),
    [
        (tiny_models.save_grounding_dino, load_detector, ["tokenizer.json", "model.safetensors"]),
        (tiny_models.save_sam2, MaskTracker, ["model.safetensors"]),
        (tiny_models.save_llava, Captioner, ["chat_template.jinja"]),
        (tiny_models.save_clip, ClipSimilarity, ["tokenizer.json"]),
    ],
)
def test_perception_model_loads_from_the_cache_and_completes_partial_downloads(
    hub, save, load_model, partial_files
):
    save(hub.get_remote("owner/name"))
    load_by_id = partial(load_model, "owner/name", torch.device("cpu"))
    load_by_id()
    for file in partial_files:
        hub.evict(file)
        hub.online = False
        with pytest.raises(ModelError, match=r"cached copy raised .*no route"):
            load_by_id()
        hub.online = True
        load_by_id()
    hub.requests.clear()
    load_by_id()
    assert hub.requests == []


def test_interrupted_download_is_not_reported_as_a_corrupt_model(hub):
    publish_model(hub, "modelscope", save_plain)
    load_on_cpu("modelscope")
    hub.evict("unet/*.safetensors")
    hub.online = False
    with pytest.raises(ModelError, match=r"no route.*'shapes' needs no download"):
        load_on_cpu("modelscope")


@pytest.mark.parametrize("name", ["shape", "./absent/model", "/absent", Path("owner/name")])
def test_invalid_name_is_not_sent_to_the_hub(hub, name):
    with pytest.raises(ModelError, match=r"not a directory, .* names modelscope-lvd, .*, shapes"):
        load_on_cpu(name)


def test_directory_shadows_a_registry_name_only_if_it_contains_a_model(hub, tmp_path, monkeypatch):
    publish_model(hub, "modelscope", save_plain)
    monkeypatch.chdir(tmp_path)
    Path("modelscope").mkdir()
    assert load_on_cpu("modelscope").defaults.width == 256
    shutil.copytree(BUNDLED["shapes"], "modelscope", dirs_exist_ok=True)
    assert load_on_cpu("modelscope").defaults.width == 64


@pytest.mark.parametrize(
    ("name", "save", "tracks", "format", "message"),
    [
        ("modelscope-lvd", save_lvd, 2, None, r"adapter: tracks\[0\] has no phrase"),
        ("modelscope", save_plain, 1, None, "adapter: 'modelscope' has no control module"),
        ("i2vgen-xl", save_i2vgen, 0, None, "animates an image"),
        ("modelscope-lvd", save_lvd, 0, "native", "needs phrases"),
        ("i2vgen-xl", save_i2vgen, 0, "onnx", "cannot be exported"),
    ],
)
def test_unsupported_request_fails_before_the_download(
    hub, tmp_path, name, save, tracks, format, message
):
    publish_model(hub, name, save)
    generate = partial(boxrt.generate, PROMPT, [TRACKS[0].keys] * tracks, model=name, device="cpu")
    export = partial(boxrt.export, name, tmp_path / "bundle", format=format)
    with pytest.raises(BoxrtError, match=message):
        (export if format else generate)()
    assert not hub.cache.exists()


@pytest.mark.parametrize(
    ("track_count", "options", "message"),
    [
        (1, {"width": 100}, "multiple of 8"),
        (31, {}, "30 slots"),
        (1, {"sampler": "lcm", "preset": "fast"}, "preset"),
        (1, {"guidance_scale": 1, "negative_prompt": "blurry"}, "negative_prompt"),
    ],
)
def test_invalid_options_fail_before_the_download(hub, track_count, options, message):
    publish_model(hub, "modelscope-lvd", save_lvd)
    with pytest.raises(boxrt.InputError, match=message):
        boxrt.generate(PROMPT, TRACKS[:1] * track_count, device="cpu", **options)
    assert not hub.cache.exists()


def test_pretrained_vae_round_trip_matches_diffusers():
    name, image = "stabilityai/sd-vae-ft-mse", pytest.importorskip("skimage.data").astronaut()
    image = np.ascontiguousarray(image[48:176, 160:288])
    try:
        repository = Repository.find(name)
        weights = select_weights(repository, "", prefer_fp16=False)
        repository.announce_download(weights.files)
    except ModelError as error:
        pytest.skip(str(error))
    vae = Vae(StoredNetwork.read(repository, weights).load(AutoencoderKL, torch.float32))
    frames, _ = vae.decode(vae.encode(torch.from_numpy(image))[:, None])

    reference, processor = AutoencoderKL.from_pretrained(name), VaeImageProcessor()
    with torch.no_grad():
        pixels = reference(processor.preprocess(Image.fromarray(image))).sample
    expected = np.asarray(processor.postprocess(pixels)[0])
    assert compute_psnr(frames[0].numpy(), expected) > 60
    assert compute_psnr(frames[0].numpy(), image) > 25
