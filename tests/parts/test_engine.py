"""Declared parts and outputs, in the engine and in bundles."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.members import make_bundle, make_member
from tests.parts.support import RANGES, SIGNS, architectures
from vlnse.base.devices import choose_device
from vlnse.base.errors import InputError
from vlnse.bundle.loading import load_bundle, open_graphs
from vlnse.bundle.manifest import MANIFEST, SELF_CHECK, read_manifest, write_manifest
from vlnse.bundle.scripts import varied_scripts
from vlnse.bundle.self_check import record, step_errors
from vlnse.ensemble.parts import OutputSpec, PartSpec
from vlnse.runtimes.choice import torch_ensemble
from vlnse.world.observation import Part
from vlnse_export.bundling import Options, export_members


def first_steps(ensemble, observations):
    text = ensemble.tokenize("walk past the sofa", truncate=True)
    return ensemble.step(ensemble.start([text] * len(observations)), observations)


def some_observations(ensemble):
    return [seen for script in varied_scripts(ensemble.spec) for seen in script.observations]


def sign_reader(**declarations):
    with architectures():
        member = make_member("sign-reader", seed=7)
    vars(member.policy).update(declarations)
    return member


def test_outputs_are_those_of_each_episode_alone_combined_over_the_members_that_add_them(members):
    ensemble = torch_ensemble(members)
    observations = some_observations(ensemble)
    assert {0, SIGNS.max_rows} < {len(seen.parts["signs"].ids) for seen in observations}
    alone = [torch_ensemble([member]) for member in members[::2]]
    for seen, outcome in zip(observations, first_steps(ensemble, observations), strict=True):
        one, other = (first_steps(each, [seen])[0].outputs for each in alone)
        scores, ids = outcome.outputs["sign_scores"]
        assert ids == seen.parts["signs"].ids and scores.shape == (len(ids),) and outcome.finite
        np.testing.assert_allclose(scores, one["sign_scores"].values + other["sign_scores"].values, atol=1e-4)
        speed = (one["speed"].values + other["speed"].values) / 2
        np.testing.assert_allclose(outcome.outputs["speed"].values, speed, atol=1e-5)


def test_an_outputs_rows_are_the_parts_rows(members):
    ensemble, policy = torch_ensemble(members[:1]), members[0].policy
    seen = some_observations(ensemble)[0]
    [state] = ensemble.start([ensemble.tokenize("walk past the sofa", truncate=True)])
    with torch.no_grad():
        rows = policy.sign(torch.tensor(seen.parts["signs"].values)).numpy()
    expected = rows @ ensemble.member_states(state)[0]["state"][0]
    np.testing.assert_allclose(
        ensemble.step([state], [seen])[0].outputs["sign_scores"].values, expected, atol=1e-5
    )


def test_parts_count_in_an_episodes_memory(members):
    ensemble = torch_ensemble(members)
    seen = some_observations(ensemble)[0]
    many, none = Part(np.ones((9, 5), np.float32), list("abcdefghi")), Part(np.ones((0, 5), np.float32))
    outcomes = first_steps(
        ensemble, [replace(seen, parts={**seen.parts, "signs": own}) for own in (many, none)]
    )
    larger, smaller = (ensemble.footprint(each.state).shared for each in outcomes)
    assert smaller == seen.features.nbytes + seen.panorama.nbytes + RANGES.nbytes
    assert larger > smaller + SIGNS.nbytes


def test_stacked_members_and_graphs_bound_to_a_device_give_the_same_outputs(members, bundle, device):
    plain = torch_ensemble(members)
    expected = record(plain, scripts := varied_scripts(plain.spec))
    stacked = torch_ensemble(members, "sum", choose_device(device), stacked=True)
    assert len(stacked.runtimes) == 2
    for ours in (stacked, open_graphs(bundle, plain.spec, device, on_device=True)):
        assert step_errors(ours, scripts, expected, states_too=True).max() < 1e-4


@pytest.mark.parametrize(
    ("declarations", "message"),
    [
        (
            {"reads_parts": {"signs": SIGNS, "ranges": PartSpec(shape=(12,))}},
            r"'ranges' is an array of shape \(3, 4\)",
        ),
        ({"adds_outputs": {"speed": OutputSpec(shape=(2,), combine="sum")}}, "output 'speed' is the mean of"),
        ({"adds_outputs": {"near": OutputSpec(rows_of="ranges")}}, "follows the rows of 'ranges'"),
        ({"reads_parts": {"signs": SIGNS, "dots": PartSpec(shape=(), max_rows=1020)}}, "1029 rows in all"),
        ({"reads_parts": {"signs": SIGNS, "a/b": RANGES}}, "a/b.* should match"),
        ({"adds_outputs": {"mood": OutputSpec()}}, "'mood' of sign-reader-7's step is missing"),
    ],
)
def test_declarations_that_cannot_hold_are_refused(members, declarations, message):
    with pytest.raises(InputError, match=message):
        ensemble = torch_ensemble([members[0], sign_reader(**declarations)])
        first_steps(ensemble, some_observations(ensemble)[:1])


def test_an_output_of_another_shape_than_declared_is_not_exported(tmp_path):
    member = sign_reader(adds_outputs={"speed": OutputSpec(shape=(3,))})
    with pytest.raises(InputError, match=r"has shape \(1, 2\).* must have shape \(1, 3\)"):
        export_members([member], "sum", tmp_path / "bundle", {})


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("arch", ["sign-reader", "ranging-duet"])
def test_a_bundle_gives_torchs_outputs(arch, precision, tmp_path):
    with architectures():
        member = make_member(arch)
    export_members([member], "sum", tmp_path / "bundle", {}, Options(precision, min_agreement=0))
    ours, plain = load_bundle(tmp_path / "bundle", "cpu").ensemble, torch_ensemble([member])
    observations = [script.observations[0] for script in varied_scripts(plain.spec)]
    for found, expected in zip(
        first_steps(ours, observations), first_steps(plain, observations), strict=True
    ):
        assert found.outputs.keys() == member.policy.adds_outputs.keys()
        for name, output in found.outputs.items():
            tolerance = 1e-4 if precision == "fp32" else 0.1
            np.testing.assert_allclose(
                output.values, expected.outputs[name].values, atol=tolerance, strict=True
            )


def test_a_bundle_whose_output_differs_from_the_recorded_one_is_refused(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    with np.load(copy / SELF_CHECK) as saved:
        arrays = dict(saved)
    arrays["2/output/2/sign_scores"][-1] += 0.01
    np.savez(copy / SELF_CHECK, **arrays)
    spec = read_manifest(copy).ensemble
    (copy / MANIFEST).unlink()
    write_manifest(copy, spec, {})
    with pytest.raises(InputError, match="sign-reader-2 misses"):
        load_bundle(copy, "cpu")


def test_only_a_bundle_that_declares_something_has_the_new_format(bundle, tmp_path):
    plain, declaring = (
        json.loads((each / MANIFEST).read_text()) for each in (make_bundle(tmp_path, 1), bundle)
    )
    assert (plain["version"], declaring["version"]) == (2, 3)
    assert not {"parts", "outputs"} & plain["ensemble"]["members"][0].keys()
    assert declaring["ensemble"]["members"][0]["parts"]["signs"] == {"shape": [5], "max_rows": 9}
