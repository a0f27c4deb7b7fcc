import msgspec
import pytest
from safetensors.torch import load_file

from tests.checkpoints import tiny_checkpoint
from tests.ranks import run
from tests.server.harness import GENERATE, body_for, serving, start_engine
from tokenshard.training import WeightSender

PARAMS = {"seed": 1, "max_tokens": 4, "ignore_eos": True, "return_sampling_mask": True, "top_k": 9}
BODY = body_for(GENERATE, **PARAMS)


@pytest.fixture
def admin(checkpoint):
    with start_engine(checkpoint) as engine, serving(engine, enable_admin_routes=True) as client:
        yield client


def assert_serves(client, folder, version):
    (choice,) = client.ok(GENERATE, BODY)["choices"]
    expected = run(folder, [BODY["token_ids"]], PARAMS)[0].outputs[0]
    assert choice["sampling_logprobs"] == expected.sampling_logprobs.tolist()
    assert choice["weight_versions"] == [{"version": version, "start": 0, "end": 4}]
    assert client.get("/weight_info").json() == {"weight_version": version}


def test_pause_and_sleep(admin, checkpoint, background):
    assert admin.ok("/pause?mode=wait&clear_cache=False", None) == {"status": "paused"}
    assert admin.get("/is_paused").json() == {"is_paused": True}
    assert "paused" in admin.refused(GENERATE, BODY, 503)["message"]
    assert admin.get("/health").status_code == 200
    assert admin.ok("/resume", None) == {"status": "resumed"}

    assert admin.ok("/sleep?level=2&mode=keep", None) == {"status": "sleeping", "level": 2}
    queued = background(assert_serves, admin, checkpoint, "default")
    assert admin.ok("/wake_up?tags=weights", None) == {"status": "sleeping", "tags": ["weights"]}
    assert (admin.get("/is_sleeping").json(), queued.done()) == ({"is_sleeping": True}, False)
    assert admin.ok("/wake_up", None) == {"status": "awake", "tags": ["weights", "kv_cache"]}
    queued.result()
    assert admin.ok("/reset_prefix_cache?reset_running_requests=true", None) == {"success": True}
    assert admin.get("/get_world_size").json() == {"world_size": 1}


def test_updates_from_disk_and_from_a_trainer(admin, checkpoint, tmp_path):
    newer = tiny_checkpoint(tmp_path, seed=1)
    admin.ok("/update_weights_from_disk", {"model_path": newer, "weight_version": "disk"})
    assert_serves(admin, newer, "disk")

    sender, tensors = WeightSender(1), list(load_file(f"{checkpoint}/model.safetensors").items())
    admin.ok("/start_weight_update", None)
    for half in tensors[:9], tensors[9:]:
        sent = msgspec.to_builtins(sender.send(half))
        admin.ok("/init_weight_transfer_engine", {"init_info": sent["init_info"]})
        admin.ok("/update_weights", {"update_info": sent["update_info"]})
        assert_serves(admin, newer, "disk")
    admin.ok("/finish_weight_update", {"weight_version": "sent"})
    assert_serves(admin, checkpoint, "sent")
    admin.ok("/update_weight_version", {"new_version": "renamed"})
    assert_serves(admin, checkpoint, "renamed")


def test_a_bad_call_is_refused_with_its_cause_and_changes_nothing(admin, checkpoint):
    info = {"names": ["a"], "dtype_names": ["float32"], "shapes": [[1]]}
    for route, body, cause in [
        ("/pause?mode=halt", None, "abort, wait, keep"),
        ("/pause?clear=1", None, "'clear'"),
        ("/pause?mode=wait", {"mode": "keep"}, "disagree on 'mode'"),
        ("/pause", {"clear": True}, "'clear'"),
        ("/sleep?tags=cache", None, "tags"),
        ("/sleep?level=0&tags=weights", None, "level 0 frees nothing"),
        ("/start_weight_update", {"is_checkpoint_format": False}, "not supported"),
        ("/update_weights", {"weight_dir": "/no/such"}, "no folder"),
        ("/update_weights", {"weight_dir": None}, "update_info is missing"),
        ("/update_weights", {"weight_dir": checkpoint, "update_info": info}, "give one of"),
        ("/sleep?level=high", None, "level='high'"),
        ("/wake_up?tags=cache", None, "weights, kv_cache"),
        ("/update_weights_from_disk", {}, "model_path is missing"),
        ("/update_weights_from_disk", {"model_path": "/no/such"}, "no folder"),
        ("/update_weights_from_disk", {"model_path": "a\0b"}, "no folder"),
        ("/update_weights_from_disk", {"model_path": "a" * 5000}, "no folder"),
        (
            "/update_weights_from_disk",
            {"model_path": checkpoint, "weight_version": "\n"},
            "version",
        ),
        ("/update_weights", {"update_info": info}, "init_weight_transfer_engine first"),
        ("/init_weight_transfer_engine", {"init_info": {}}, "master_address is missing"),
        ("/finish_weight_update", {}, "no weight update is open"),
    ]:
        assert cause in admin.refused(route, body)["message"]

    nobody = {"master_address": "file:///no/such", "master_port": 0, "world_size": 2}
    admin.ok("/init_weight_transfer_engine", {"init_info": nobody})
    admin.ok("/start_weight_update", None)
    assert "no sender" in admin.refused("/update_weights", {"update_info": info})["message"]
    assert_serves(admin, checkpoint, "default")
