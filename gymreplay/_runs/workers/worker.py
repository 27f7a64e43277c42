"""What a worker does, on any engine: record what its part lacks of its share."""

import dataclasses
import time
import traceback
from contextlib import ExitStack

from gymreplay import ReplayBuffer
from gymreplay._buffer.checkpoint import stream_to_part
from gymreplay._buffer.core import core_of
from gymreplay._datasets.filesystem.files import WriteFailed
from gymreplay._datasets.filesystem.lock import Busy
from gymreplay._datasets.filesystem.remote import Unreachable
from gymreplay._datasets.manifest import Manifest
from gymreplay._datasets.multi_writer import claim_part
from gymreplay._datasets.spaces import space_from_data, space_to_data
from gymreplay._errors import GymReplayError
from gymreplay._runs.envs import make_env
from gymreplay._runs.loop import Tally, play
from gymreplay._runs.policies import make_policy
from gymreplay._runs.recording import run_recorder
from gymreplay._runs.resuming import recorded_in_part
from gymreplay._runs.workers.protocol import Ending, Failure, Finished, Line, Mistake, Ready, Share
from gymreplay._store.layout import Layout

_REPORT_SECONDS = 0.1
_CAPACITY = 256  # nobody samples a worker's buffer: steps only pass through


def work(share: Share, line: Line) -> Ending:
    """However this ends, the steps that were recorded are written, if they can be."""
    try:
        return Finished(_record(share, line))
    except WriteFailed as error:
        return Failure(f"could not write {share.part} ({error.__cause__})")
    except (Busy, Unreachable) as error:  # these may pass
        return Failure(f"found that {error}")
    except GymReplayError as error:
        return Mistake(error)
    except Exception as error:
        summary = f"failed with {traceback.format_exception_only(error)[-1].strip()}"
        return Failure(summary, traceback.format_exc())


def _record(share: Share, line: Line) -> Tally:
    with ExitStack() as outer, ExitStack() as inner:
        lock = claim_part(share.part)
        outer.callback(lock.release)
        done = before = recorded_in_part(share.part) - share.held
        if share.is_met_by(done) or not line.carry_on(done):
            return done

        rest = share.rest(done)
        env = make_env(share.config)
        inner.callback(env.close)
        buffer = outer.enter_context(ReplayBuffer(_CAPACITY, compress=False))
        core = core_of(buffer)
        core.adopt_schema(share.manifest.schema)  # to refuse what the dataset would refuse
        policy = make_policy(rest, env)
        recorder = run_recorder(share.config, env, buffer, share.earlier, share.run_seed)
        inner.pop_all()  # the recorder closes the env from here on
        inner.callback(recorder.close)
        if not line.admitted(Ready(_portable(core.manifest("stream")))):
            return done

        stream_to_part(core, share.part, lock, share.config.settings.buffer.flush_seconds)
        inner.callback(buffer.flush)  # so that the cuts are implied, as in a plain run
        due = 0.0
        for tally in play(recorder, policy, rest.settings.run):
            done = before + tally
            if time.monotonic() >= due:
                if not line.carry_on(done):
                    break
                due = time.monotonic() + _REPORT_SECONDS
    return done


def _portable(manifest: Manifest) -> Manifest:
    """With the spaces as the dataset keeps them. An env's own may not pickle, or need its code."""
    layout = manifest.schema.layout
    assert layout is not None
    obs, action = (
        space_from_data(space_to_data(tree.space)) for tree in (layout.obs, layout.action)
    )
    schema = dataclasses.replace(manifest.schema, layout=Layout(obs, action, layout.declared))
    return dataclasses.replace(manifest, schema=schema)
