"""Runs a call that is not a hit exactly once: eagerly, or by capturing it and launching the graph."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from cuda_graphkit import interop
from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import refuse_forked_child
from cuda_graphkit.cache._admission import Sighting
from cuda_graphkit.cache._audit import compare_captures
from cuda_graphkit.cache._call import Call
from cuda_graphkit.cache._capturing import Capture
from cuda_graphkit.cache._effects import READS_REPLACED_ARRAY, check_inputs
from cuda_graphkit.cache._entry import Entry, LaunchFailed, Slot
from cuda_graphkit.cache._guard import is_only_gpu_thread
from cuda_graphkit.cache._holdings import capture_lock, graveyard
from cuda_graphkit.cache._invoke import invoke
from cuda_graphkit.cache._lanes import lane_for, wait_for_eager_runs
from cuda_graphkit.cache._store import Store
from cuda_graphkit.cache._words import Signature
from cuda_graphkit.errors import CaptureError, CudaError
from cuda_graphkit.graph._stream import stream_handle
from cuda_graphkit.interop.base import Uncacheable


class Attempt(NamedTuple):
    """How a capture ended."""

    launched: bool
    result: Any
    refusal: str | None  # why the graph was not kept
    error: BaseException | None  # after a launch, the function's own; otherwise, what stopped the capture


class Runner(Store):
    __slots__ = ()

    def _run_inline(self, call: Call) -> Any:
        self._eager += 1
        return invoke(call, call.args, call.kwargs)

    def _run_eagerly(self, call: Call, signature: Signature | None) -> Any:
        self._eager += 1
        signature = signature or call.read_place()
        if not signature.stream and call.stream is None:
            return call.function(*call.args, **call.kwargs)
        # Wait out another thread's capture of this stream. Holding the lane throughout would deadlock a
        # function that waits for a thread, such as autograd's, that makes cached calls of its own.
        with (lane := lane_for(signature.context, signature.stream)):
            lane.eager_threads.append(thread := threading.get_ident())
        try:
            return invoke(call, call.args, call.kwargs)
        finally:
            lane.eager_threads.remove(thread)

    def _not_replayed(self, call: Call, slot: Slot, entry: Entry | None, failure: Exception | None) -> Any:
        refuse_forked_child()
        if call.stream is not None:
            stream_handle(call.stream)
        if failure is None:
            return self._run_eagerly(call, None)
        if isinstance(failure, LaunchFailed):
            if entry is not None:
                self._drop(entry)
            return self._fall_back(call, slot, None, str(failure.__cause__), failure.__cause__)
        return self._fall_back(call, slot, None, str(failure), None)

    def _fall_back(
        self, call: Call, slot: Slot, signature: Signature | None, reason: str, cause: BaseException | None
    ) -> Any:
        reason = self._note_failure(slot, reason)
        if self._options.strict:
            raise CaptureError(f"{call.key!r} cannot run as a graph: {reason}.") from cause
        # An exception here is the function's own, and then there is nothing to warn about.
        result = self._run_eagerly(call, signature)
        slot.history.warn_once(call.key, reason)
        return result

    def _note_failure(self, slot: Slot, reason: str) -> str:
        self._failures += 1
        slot.unbind()
        slot.history.note = f"runs eagerly: {reason.rstrip('.')}"
        return reason.rstrip(".")

    def _capture(
        self, call: Call, slot: Slot, signature: Signature, sighting: Sighting, audited: Entry | None
    ) -> Any:
        attempt = self._attempt(call, slot, signature, audited)
        if attempt is None:
            return self._run_eagerly(call, signature)
        if attempt.refusal is None:
            sighting.refusal, sighting.attempts, sighting.streak = None, 0, 0
            return attempt.result
        try:
            if attempt.launched and attempt.error is not None:
                self._note_failure(slot, attempt.refusal)
                raise attempt.error
            sighting.refusal = attempt.refusal.rstrip(".")
            sighting.postpone()
            if not attempt.launched:
                return self._fall_back(call, slot, signature, attempt.refusal, attempt.error)
            reason = self._note_failure(slot, attempt.refusal)
            if self._options.strict:
                raise CaptureError(f"{call.key!r} ran once, but cannot be replayed: {reason}.")
            slot.history.warn_once(call.key, reason)
            return attempt.result
        finally:
            del attempt  # its error would form a cycle with this frame

    def _attempt(self, call: Call, slot: Slot, signature: Signature, audited: Entry | None) -> Attempt | None:
        """None if another thread is in the way."""
        # Waiting could deadlock with whatever the other thread's function is waiting for.
        if not capture_lock.acquire(blocking=False):
            return None
        capture = None
        try:
            lane = lane_for(signature.context, signature.stream)
            with lane, interop.on_stream(lane.stream):
                if not wait_for_eager_runs(lane):
                    return None
                check_inputs(signature)
                capture = Capture(call, slot, signature, lane, self._options.keep_alive)
                result, refusal = self._capture_and_launch(capture, audited)
            return Attempt(True, result, refusal, capture.raised)
        except BaseException as error:
            if capture is not None:
                capture.undo()
            if audited is not None:
                self._drop(audited)
            if isinstance(error, LaunchFailed):
                return Attempt(False, None, str(error.__cause__), error.__cause__)
            if isinstance(error, CaptureError | CudaError | Uncacheable):
                return Attempt(False, None, str(error), error)
            self._note_failure(slot, f"the last capture ended with {type(error).__name__}")
            raise
        finally:
            capture = None
            capture_lock.release()
            graveyard.sweep()

    def _capture_and_launch(self, capture: Capture, audited: Entry | None) -> tuple[Any, str | None]:
        """Return the call's result, and why its graph was not kept. If this raises, nothing has run."""
        call, slot, options = capture.call, capture.slot, self._options
        displaced = audited or slot.entries.get(self._variant_key(capture.before))
        shares_memory = displaced is not None and options.check == "graph" and audited is None
        if displaced is not None and shares_memory:
            self._drop(displaced)
        guard = is_only_gpu_thread() if options.guard is None else options.guard
        slot.history.unguarded = not guard
        capture.run(guard, displaced.holdings.remains if displaced and shares_memory else None)
        capture.check_runnable(options.keep_alive)
        if audited is not None and capture.raised is None:
            slot.history.note = compare_captures(audited, capture, slot.history.convention.positional)

        refusal = self._refusal_to_keep(capture)
        if refusal is not None:
            capture.make_executable(None)
            return capture.launch_once(), refusal

        with self._lock:
            displaced = displaced or slot.entries.get(self._variant_key(capture.after))
            if displaced is not None:
                self._drop(displaced)
            evicted = self._make_room(capture.entry.size)
        donor = next((each for each in (displaced, *evicted) if each and each.lane is capture.lane), None)
        updated = capture.make_executable(donor.holdings.remains if donor else None)
        result = capture.launch()
        self._captures += 1
        self._updates += updated
        capture.entry.replays = audited.replays + 1 if audited else 0
        self._install(call, slot, capture.entry, capture.after)
        return result, None

    def _refusal_to_keep(self, capture: Capture) -> str | None:
        history = capture.slot.history
        if capture.raised is not None:
            # The work before the exception runs, as it would have eagerly.
            return f"the last capture ended with {type(capture.raised).__name__}"
        if not capture.contents.params:
            return "it enqueued nothing on the captured stream. Pass the stream that it uses as stream="
        if self._max_bytes is None:
            self._max_bytes = calls.call("cuDeviceTotalMem", calls.call("cuCtxGetDevice")) // 2
        if capture.entry.size > self._max_bytes:
            return f"its temporaries take {capture.entry.size} bytes, over max_bytes ({self._max_bytes})"
        try:
            if self._options.check == "arguments":
                capture.check_repeatable(history.convention.positional)
            capture.plan_result(borrow=self._options.outputs == "borrow")
        except Uncacheable as refusal:
            history.rebinding_fails |= str(refusal) == READS_REPLACED_ARRAY
            return str(refusal)
        return None
