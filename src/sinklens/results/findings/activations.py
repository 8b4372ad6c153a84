"""What the filler does inside the model: to the logit lens, and to the MLPs' activations."""

import xarray as xr

from sinklens.prompts.fillers import Filler
from sinklens.results.experiment import experiment_of
from sinklens.results.findings.accuracy import of_the_filler
from sinklens.results.findings.finding import Estimate, Finding, Unit
from sinklens.results.lookup import Results, results_of
from sinklens.results.means import FALSE_DISCOVERY_RATE, changes
from sinklens.results.wording import count

STATISTICS = {
    "near_zero": "near-zero share",
    "l1": "mean size",
    "l2": "root mean square",
    "gini": "Gini coefficient",
}
SCOPES = {"question": "on question tokens", "all": "on all tokens, the filler's own among them"}
_REPEATED_QUESTION = Filler(kind="question").name
# What shows that a filler changes something, but not that it computes, in the order of the page.
_INDIRECT = {
    "lens": "logit-lens",
    "mlp": "mlp-activations",
    "filler_patching": "patching-the-filler",
    "hiding": "patching-the-filler",
}


def findings(results: Results) -> list[Finding]:
    """Return the findings of the lens and mlp results."""
    found = _untested(results)
    for lens in results_of(results, "lens"):
        found += _lens(lens)
    for mlp in results_of(results, "mlp"):
        found += [*_first_mlp(mlp), _changed_mlps(mlp)]
    return found


def _untested(results: Results) -> list[Finding]:
    """Say that nothing here tells whether the filler computes, unless it was read or swapped."""
    if results_of(results, "decode") or results_of(results, "swap"):
        return []
    for analysis, evidence in _INDIRECT.items():
        for result in results_of(results, analysis):
            experiment = experiment_of(result)
            # A filler that repeats the question knows it, wherever it stands.
            if experiment.place == "after" or experiment.filler.endswith(_REPEATED_QUESTION):
                why = "the filler was neither decoded nor swapped"
                advice = "Add the analyses decode and swap, which need short answers."
            else:
                why = "this filler stands before the question"
                advice = (
                    "It cannot see the question, so it can work out nothing about it. To test one "
                    "that follows the question: sinklens run filler."
                )
            untested = Finding(
                key="computed",
                question="Is anything computed in the filler?",
                experiment=experiment,
                evidence=evidence,
                verdict="not tested",
                note=f"{why.capitalize()}. {advice}",
                remark=why,
            )
            return [untested]
    return []


def _lens(lens: xr.Dataset) -> list[Finding]:
    change = changes(lens, "entropy")
    most_changed = int(abs(change["mean"].sel(condition="filled")).idxmax())
    last = int(change["layer"][-1])
    questions = {"most": ("Where does the filler change the lens's guess most?", most_changed)}
    if last != most_changed:
        questions["last"] = ("How does it change the guess at the last layer measured?", last)
    return [
        of_the_filler(
            lens,
            change.sel(layer=layer),
            key=f"lens_entropy_{which}",
            question=question,
            evidence="logit-lens",
            measure=f"at the prompt's last token, after layer {layer}, the change in entropy",
            unit=Unit.NATS_CHANGE,
        )
        for which, (question, layer) in questions.items()
    ]


def _first_mlp(mlp: xr.Dataset) -> list[Finding]:
    found, layer, scope = [], int(mlp["layer"].min()), mlp.attrs["token_scope"]
    if "first_mlp" in mlp.attrs and layer == 0:
        fixed = Finding(
            key="first_mlp_fixed",
            question="Can the filler reach the first MLP?",
            experiment=experiment_of(mlp),
            evidence="mlp-activations",
            verdict="no",
            note="It never sees attention in this model, so no filler can change it at a question "
            "token, and the paper's claim about it does not apply.",
        )
        if scope == "question":
            return [fixed]
        found.append(fixed)
    # The figures show the controls.
    first = mlp.sel(layer=[layer], condition=["plain", "filled"])
    return found + [
        of_the_filler(
            mlp,
            changes(first, variable).sel(layer=layer),
            key=f"mlp_{variable}_change",
            question=f"Does the filler move the {name} in the MLP of layer {layer}?",
            evidence="mlp-activations",
            measure=f"{SCOPES[scope]}, the change",
            unit=Unit.CHANGE,
        )
        for variable, name in STATISTICS.items()
    ]


def _changed_mlps(mlp: xr.Dataset) -> Finding:
    q_values = changes(mlp, "near_zero")["q_value"].sel(condition="filled")
    return Finding(
        key="mlp_layers_changed",
        question="In how many layers does the filler move the near-zero share?",
        experiment=experiment_of(mlp),
        evidence="mlp-activations",
        measure=f"at a false discovery rate of {FALSE_DISCOVERY_RATE:.0%}, the number",
        estimate=Estimate(float((q_values < FALSE_DISCOVERY_RATE).sum())),
        unit=Unit.COUNT,
        count=mlp.sizes["prompt"],
        note=f"That is out of {count(mlp.sizes['layer'], 'layer')}.",
    )
