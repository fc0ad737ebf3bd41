"""From a recipe to a ready attack."""

from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import torch

from apt_bench.benchmark.classes import Classes, display_names, imagenet_classes
from apt_bench.benchmark.classifier import DTYPES
from apt_bench.benchmark.distance import Distance
from apt_bench.benchmark.errors import InputError
from apt_bench.benchmark.hardware import fast_dtype
from apt_bench.benchmark.identity import Precision
from apt_bench.benchmark.manifest import Network
from apt_bench.generate.apt import Apt
from apt_bench.generate.generators.diffusion import DiffusionGenerator, load_pipeline
from apt_bench.generate.generators.gan import GanGenerator
from apt_bench.generate.generators.protocol import Generator
from apt_bench.generate.generators.vae import VaeGenerator, load_autoencoder
from apt_bench.generate.pivots import PivotCache
from apt_bench.generate.recipe import Recipe
from apt_bench.generate.stylegan import Checkpoint, load_checkpoint


def tuning_precision(recipe: Recipe, device: torch.device) -> Precision:
    if recipe.precision != "auto":
        return recipe.precision
    return "bf16" if fast_dtype(device) == torch.bfloat16 else "fp32"


def assemble(
    name: str, recipe: Recipe, classes: Classes, distance: Distance, device: torch.device, cache_folder: Path
) -> Apt:
    precision = tuning_precision(recipe, device)
    dtype = DTYPES[precision]
    distance = distance.on(device, dtype)

    @cache
    def stylegan(source: str) -> tuple[Checkpoint, Network]:
        if classes != imagenet_classes():
            raise InputError(
                "StyleGAN-XL's generator and discriminator are conditioned on ImageNet's 1,000 classes, and "
                "this model has others. Use --recipe apt without a discriminator."
            )
        checkpoint = load_checkpoint(source)
        if checkpoint.mapping.num_classes != len(classes):
            raise InputError(f"{source} has {checkpoint.mapping.num_classes} classes, not ImageNet's 1,000.")
        return checkpoint, Network(name=public_name(source), weights=checkpoint.digest)

    generator: Generator
    source, label = recipe.generator, public_name(recipe.generator)
    if recipe.family == "vae":
        generator = VaeGenerator(load_autoencoder(source), label, device, dtype)
    elif recipe.family == "diffusion":
        prompts = [f"a photo of a {name}" for name in display_names(classes)]
        generator = DiffusionGenerator(
            load_pipeline(source), label, prompts, recipe.denoising_steps, device, dtype
        )
    else:
        checkpoint, network = stylegan(source)
        checkpoint.synthesis.compute_dtype = dtype
        generator = GanGenerator(
            checkpoint.mapping.to(device), checkpoint.synthesis.to(device), network, distance
        )

    networks = {"generator": generator.network, "lpips": distance.network}
    discriminator = None
    if recipe.discriminator == "own" and recipe.family != "stylegan-xl":
        raise InputError(
            "Only StyleGAN-XL has its own discriminator. Pass --param discriminator=PATH, or =none."
        )
    if recipe.discriminator != "none":
        checkpoint, networks["discriminator"] = stylegan(
            source if recipe.discriminator == "own" else recipe.discriminator
        )
        discriminator = checkpoint.discriminator.to(device)

    context = repr((recipe.family, recipe.denoising_steps, precision, distance.network.weights, classes))
    pivot_cache = PivotCache(cache_folder / "pivots", context)
    # A set may be published, so it records a local file by name and digest rather than by its path.
    recorded = recipe.model_copy(
        update={
            "generator": label,
            "discriminator": public_name(recipe.discriminator),
            "precision": precision,
        }
    )
    return Apt(name, recorded, generator, distance, networks, discriminator, pivot_cache)


def public_name(source: str) -> str:
    """Without a local file's folders, or a URL's password and query."""
    if "://" in source:
        url = urlsplit(source)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
    path = Path(source).expanduser()
    return path.resolve().name if path.exists() else source
