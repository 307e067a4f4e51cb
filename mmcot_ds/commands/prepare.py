"""`mmcot-ds prepare` fills the packed cache of a job's data ahead of training."""

import argparse

from mmcot_ds.commands.arguments import add_job_arguments, load_job_config

SUMMARY = "Tokenise the data and encode its images now, rather than when training starts."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # --output-dir has no effect here. It is accepted so that the arguments of `train` can be reused.
    add_job_arguments(parser, argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    config = load_job_config(args)
    from mmcot_ds.parallel.context import choose_device
    from mmcot_ds.run.job import prepare_job

    job = prepare_job(config, choose_device(config.parallel))
    for name, split in (("train", job.train), ("eval", job.eval)):
        if split is None:
            continue
        packed = split.packed
        longest_prompt = max(packed.lengths("prompts"))
        contents = f"{len(packed)} rows, {len(packed.images)} images, prompts of up to {longest_prompt} tokens"
        print(f"{name}: {contents}, in {packed.folder}")
