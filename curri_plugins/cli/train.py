"""`curri train`: TRL's DPO script, with our readers and callbacks."""

import argparse
import os
from pathlib import Path
from typing import Any, NoReturn

import torch
import trl

from curri_plugins import files, ranks
from curri_plugins.cli import flags, inputs
from curri_plugins.cli.launch import launch, launcher_for
from curri_plugins.cli.methods import build_callbacks
from curri_plugins.errors import CurriError
from curri_plugins.trainer.attach import attach


class _Parser(trl.TrlParser):
    def error(self, message: str) -> NoReturn:
        raise CurriError(f"{message}. See trl dpo --help.")


def run(options: argparse.Namespace) -> tuple[Any, str] | None:
    parser, config = _read_config(options)
    _, leftover = parser.parse_known_args(options.others)
    known = [*flags.TRAINING, *(action.dest for action in parser._actions)]
    if launcher := launcher_for([*config, *leftover], known):
        launch(launcher, options.argv)
        return None
    try:
        script, args, model, mixture, _ = parser.parse_args_into_dataclasses(
            options.others, return_remaining_strings=True, look_for_args_file=False
        )
        trainer = _build_trainer(options, script, args, model, mixture)
    except (ValueError, ImportError) as error:
        raise CurriError(str(error)) from error
    resumed = {"true": True, "false": None}.get(str(args.resume_from_checkpoint).lower(), args.resume_from_checkpoint)
    output = trainer.train(resume_from_checkpoint=resumed)
    trainer.save_model(args.output_dir)
    if args.push_to_hub:
        trainer.push_to_hub(dataset_name=script.dataset_name)
    ours = {
        name: value for log in trainer.state.log_history for name, value in log.items() if name.startswith("curri/")
    }
    result = {"output_dir": args.output_dir, "steps": output.global_step, "metrics": output.metrics | ours}
    text = f"Saved the model to {args.output_dir}. `curri evaluate` and `curri report` take that folder."
    return (result, text) if ranks.is_main() else None


def _read_config(options: argparse.Namespace) -> tuple[_Parser, list[str]]:
    """Ours go into `options`, and TRL's become the parser's defaults. The rest are returned, as flags."""
    config = inputs.read_config(options)
    inputs.fill_in(options, {name: config.pop(name, None) for name in flags.TRAINING})
    if not isinstance(environment := config.pop("env", {}), dict):
        raise CurriError("env in the configuration must map names to values.")
    os.environ.update({str(name): str(value) for name, value in environment.items()})
    if getattr(options, "listwise", False):
        inputs.fill_in(options, {"pairs": "list"})
    parser = _Parser(
        (trl.ScriptArguments, trl.DPOConfig, trl.ModelConfig, trl.DatasetMixtureConfig), allow_abbrev=False
    )
    # TRL's default, bf16, is an error on a machine with no accelerator.
    without_accelerator = {} if torch.accelerator.is_available() else {"use_cpu": True, "bf16": False}
    return parser, parser.set_defaults_with_config(**without_accelerator | config)


def _build_trainer(options: argparse.Namespace, script: Any, args: Any, model: Any, mixture: Any) -> Any:
    if not model.model_name_or_path:
        raise CurriError("Name the model with --model_name_or_path.")
    training, test = _read_splits(options, script, args, mixture)
    callbacks = build_callbacks(options, args, training)
    trusting = next((each for each in (args, model) if hasattr(each, "trust_remote_code")), None)
    loading = {
        "revision": model.model_revision,
        "trust_remote_code": bool(trusting and trusting.trust_remote_code),
        "attn_implementation": model.attn_implementation,
        "dtype": model.dtype,
    }
    if (quantization := trl.get_quantization_config(model)) is not None:
        loading["quantization_config"] = quantization
    args.model_init_kwargs = loading | (args.model_init_kwargs or {})
    trainer = trl.DPOTrainer(
        model.model_name_or_path,
        args=args,
        train_dataset=training,
        eval_dataset=test if args.eval_strategy != "no" else None,
        peft_config=trl.get_peft_config(model),
    )
    if script.ignore_bias_buffers:
        buffers = trainer.model.named_buffers()
        trainer.model._ddp_params_and_buffers_to_ignore = [
            name for name, buffer in buffers if buffer.dtype == torch.bool
        ]
    return attach(trainer, *callbacks)


def _read_splits(options: argparse.Namespace, script: Any, args: Any, mixture: Any) -> tuple[Any, Any]:
    if mixture.datasets:
        splits = trl.get_dataset(mixture)
    elif not script.dataset_name:
        raise CurriError("Name the data with --dataset_name: a file, a folder or a hub name.")
    is_file = not mixture.datasets and Path(script.dataset_name).expanduser().is_file()

    def read(split: str) -> Any:
        if mixture.datasets and split not in splits:
            raise CurriError(f"The mixture has the splits {list(splits)}, but not {split!r}.")
        if mixture.datasets:
            return inputs.convert(splits[split], None, options, is_trls=True)
        loading = {"config": script.dataset_config, "streaming": script.dataset_streaming}
        return inputs.read_data(script.dataset_name, split, options, **loading)

    training, held_out = read(script.dataset_train_split), Path(args.output_dir, files.RUN_FOLDER, files.HELD_OUT)
    if "test_size" in options:
        training, test = inputs.hold_out(training, options.test_size, args.seed)
        prompts_only = test.remove_columns(["chosen", "rejected"]) if "judge" in options else test
        ranks.on_main(lambda: files.write_lines(held_out, prompts_only))
        ranks.notify(f"Holding out {len(test):,} rows, in {held_out}.")
        return training, test
    ranks.on_main(lambda: held_out.unlink(missing_ok=True))  # An earlier run's, which this one trains on.
    if is_file and args.eval_strategy != "no":
        raise CurriError("One file has no test split for --eval_strategy. Hold some of it out with --test_size.")
    return training, read(script.dataset_test_split) if args.eval_strategy != "no" else None
