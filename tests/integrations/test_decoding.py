"""Beam search and assisted decoding, with no import of an integration."""

import collections
import copy
import signal
import weakref

import pytest
import torch
import transformers

import lazytpu
from lazytpu.integrations.serving import releases, steps
from lazytpu.replay import cache
from tests.integrations.test_serving import pair
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.skipif(not releases.is_supported(), reason="its classes are older")
PROMPT = torch.tensor([[9, 4, 7, 9, 4], [0, 0, 5, 6, 8]])


def generate(model, prompt=PROMPT[:1], count=8, **options):
    prompt, lengths = prompt.to(model.device), {"min_new_tokens": count, "max_new_tokens": count}
    return model.generate(prompt, attention_mask=prompt != 0, **lengths, **options)


def test_each_call_of_a_model_is_one_replay_and_one_read():
    eager, model = pair()
    lazytpu.shard(torch.ones(2).to(DEVICE), lazytpu.Mesh({"data": 2}), ("data",))  # not the model
    generate(model, num_beams=2)
    for each in (eager, model):  # a replay takes the weights as they are now
        each.lm_head.weight.data.neg_()
    lazytpu.mark_step()
    lazytpu.reset_metrics()
    actual, counts = generate(model, count=12, num_beams=2), lazytpu.metrics()
    assert (counts.compiles, counts.executions, counts.replays) == (0, 1 + 12, 11)
    assert counts.host_reads == 2 + 12 and "Fix" not in str(lazytpu.explain())
    assert isinstance(actual, lazytpu.LazyTPUTensor)
    assert_same(actual, generate(eager, count=12, num_beams=2))
    weight = weakref.ref(model.lm_head.weight)
    del model, each
    assert weight() is None


@pytest.mark.parametrize("window", [None, 9])
def test_scores_and_the_cache_are_eagers_as_it_grows_or_passes_a_window(window, monkeypatch):
    monkeypatch.setattr(steps, "_LEAST_CAPACITY", 8)
    options = {"num_beams": 2, "return_dict_in_generate": True, "output_scores": True}
    found = []
    for model in pair("Mistral", sliding_window=window):
        result = generate(model, PROMPT, 6, **options)
        assert type(result.cache) is transformers.DynamicCache
        (layer,), others = (
            result.cache.layers,
            [x for x in result.values() if x is not result.cache],
        )
        assert result.scores[0].device == layer.keys.device == model.device
        found.append([others, layer.keys, layer.values, result.cache.get_seq_length()])
    torch.testing.assert_close(*found, check_device=False, atol=1e-4, rtol=1e-4)


def test_a_model_that_takes_positions_from_its_mask():
    eager, model = pair("Falcon", alibi=True)
    assert_same(*(generate(x, PROMPT, 2, num_beams=2) for x in (model, eager)))


def test_drafts_that_are_taken_in_part():
    found = []
    for model in pair():
        assistant = copy.deepcopy(model)
        assistant.lm_head.weight.data[::3] = 0
        drafts = {"num_assistant_tokens": 2, "assistant_confidence_threshold": 0}
        assistant.generation_config.update(**drafts)
        found.append(generate(model, count=20, assistant_model=assistant))
    assert_same(found[1], found[0])
    assert lazytpu.metrics().replays > 10 and lazytpu.metrics().fallbacks == {}


def test_the_users_code_is_given_device_tensors():
    (_, model), seen = pair(), []

    def note(ids, scores):
        seen.append(scores.device.type)
        return scores

    generate(model, count=1, num_beams=2, logits_processor=[note])
    model.register_forward_hook(lambda _, __, output: seen.append(output.logits.device.type))
    generate(model, count=1, num_beams=2)
    assert seen == [torch.device(DEVICE).type] * 2


def test_bad_input_is_refused_and_the_model_stays_usable():
    eager, model = pair()
    with pytest.raises(IndexError):
        generate(model, PROMPT[:1] + 60, num_beams=2)
    with pytest.raises(ValueError, match="not_an_option"):
        generate(model, num_beams=2, not_an_option=1)
    assert_same(generate(model, num_beams=2), generate(eager, num_beams=2))


def test_a_profilers_signals_during_a_check_are_not_taken_for_hidden_state(monkeypatch):
    monkeypatch.setattr(cache, "FIRST_AUDIT", 1)
    monkeypatch.setattr(cache, "LONGEST_AUDIT", 1)
    (_, model), samples = pair(), collections.Counter()

    def sample(number, frame):
        while frame:
            samples[frame.f_code.co_name] += 1
            frame = frame.f_back

    expected, before = generate(model, num_beams=2), signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        actual = generate(model, num_beams=2)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    assert actual.tolist() == expected.tolist() and lazytpu.metrics().replays
