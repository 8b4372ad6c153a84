"""Growing a run that version 0.1 made: its results become chunks, where their numbers hold."""

from pathlib import Path

from sinklens.errors import warn
from sinklens.prompts.answers import BOXED, Answer
from sinklens.prompts.grading import final_result
from sinklens.prompts.pairs import Pair
from sinklens.prompts.tokens import encode_text
from sinklens.results.runs import Manifest, load_run
from sinklens.study.chunks import FOLDER, digest
from sinklens.study.files import validate
from sinklens.study.identity import deciding, prompts_digest, tokens_digest
from sinklens.study.plan import Plan


def upgraded(stored: Manifest, plan: Plan, folder: Path) -> tuple[Manifest, list[str]]:
    """The manifest with a chunk for each stored result, and any reasons why they do not hold."""
    old, new = stored["identity"], plan.manifest["identity"]
    upgrade: Manifest = stored | {"contents": {}, "merged": []}
    if not stored["results"]:
        is_begun = any((folder / FOLDER / f"{name}.zip").exists() for name in stored["chunks"])
        return upgrade, ["version 0.1 began it, and only that version can finish it"] * is_begun
    study, results = validate(stored["settings"]), load_run(folder)
    pairs = plan.pairs[: int(old["prompts"].split()[0])]
    if old["prompts"] != f"{len(pairs)} with digest {prompts_digest(pairs)}":
        return upgrade, ["prompts was another list or a longer one, or is now read more fully"]
    if old["weights"] not in _as_version_0_1_wrote(plan):
        return upgrade, ["weights was another checkpoint, or several that cannot be checked"]

    tasks = {name: task for task in plan.tasks for name in task.results}
    identity, reasons = {}, []
    for name, result in results.items():
        if name == "responses":
            continue
        task = tasks.get(name)
        identity[name] = deciding(study, name) | dict(task.results[name] if task else {})
        own = {"controls": list(study.controls), "relations": old["relations"]}
        own |= {"metric": None, "answers scored": "answer_logprob" in result}
        identity[name] |= {key: value for key, value in own.items() if key in identity[name]}
        reasons += [f"{name} {why}" for why in _corrections(name, list(result), pairs, plan)]
        stop = result.sizes.get("prompt", 0)
        # The examples now have more views, so they are run again.
        start = min(task.n_examples, stop) if task and name == "attention" else 0
        covered = task.pairs[start:stop] if task else []
        if task and task.after:
            continue
        if start < stop or not stop:
            chunk = {"task": task.name if task else name, "results": [name]}
            chunk |= {"start": start, "stop": stop}  # type: ignore[dict-item]
            chunk |= {"prompts": prompts_digest(covered), "tokens": tokens_digest(covered)}
            upgrade["contents"][f"{name}-0.1"] = chunk | {"stamp": digest([old, name])}
    is_same_study = all(deciding(study, name) == deciding(plan.study, name) for name in identity)
    if is_same_study and old["tokens"] != digest([pair.filled_ids for pair in pairs]):
        reasons.append("its prompts now get other tokens, as random filler does")
    if "census" in results and not reasons:
        warn("This run's census keeps the head types that the classifier of version 0.1 gave it.")
    identity = {"weights": new["weights"], "results": identity}
    return upgrade | {"identity": identity, "merged": list(upgrade["contents"])}, reasons


def _as_version_0_1_wrote(plan: Plan) -> set[str]:
    """The identity of these weights, for each set of shards that a study may have read."""
    weights, checkpoint = plan.manifest["identity"]["weights"], plan.checkpoint
    if "commit" in weights:
        return {weights["commit"]}
    return {
        digest([weights.get(file) for file in ("config.json", *checkpoint.weight_files(n, end))])
        for n in range(checkpoint.cfg.n_layers + 1)
        for end in (False, True)
    }


def _corrections(name: str, variables: list, pairs: list[Pair], plan: Plan) -> list[str]:
    """What has been corrected in a result since version 0.1."""
    study, is_gemma = plan.study, plan.checkpoint.config.model_type.startswith("gemma")
    scores_answers = {"answer_logprob", "answer_logprob_change"} & set(variables)
    corrections = {
        "was graded by rules that have since been corrected": name == "behaviour"
        or "accuracy_change" in variables,
        "scored other tokens of the gold answers than their true ones": scores_answers
        and not all(map(_has_old_answer, pairs)),
        "left out the norm after Gemma's first MLP": name in ("census", "relations") and is_gemma,
        "let rounding choose the sign of some of ARM's activations": name in ("mlp", "outputs")
        and study.arm.enabled
        and "gelu" in getattr(plan.checkpoint.cfg, "act_fn", ""),
        "had the prose filler itself as its prose control": study.filler.kind == "prose"
        and "prose" in study.controls
        and name in ("attention", "displacement", "sinks", "mlp", "outputs"),
    }
    return [why for why, applies in corrections.items() if applies]


def _has_old_answer(pair: Pair) -> bool:
    gold = pair.prompt.answer or ""
    lead_ins = [encode_text(pair.tokenizer, space + BOXED) for space in ("", " ")]
    scored = encode_text(pair.tokenizer, final_result(gold)) + encode_text(pair.tokenizer, "}")
    is_same = pair.answer in (None, *(Answer(each, scored) for each in lead_ins))
    return is_same and not ("####" in gold and "\\boxed" in gold)
