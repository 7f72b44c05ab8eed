"""A sandbox whose guest crashes."""

import pytest

from sandtree import CrashCause, GuestCrashedError, SandboxFailedError, WorkloadError


@pytest.mark.full
@pytest.mark.vm
def test_a_panic_is_the_workloads_fault_and_a_resume_says_what_was_lost(box):
    with pytest.raises(GuestCrashedError) as raised:
        box.run("echo kept >note; sync; echo c | sudo tee /proc/sysrq-trigger")
    assert isinstance(raised.value, SandboxFailedError) and isinstance(raised.value, WorkloadError)
    with pytest.warns(RuntimeWarning, match="has lost its processes"):
        assert box.resume().crash.cause == CrashCause.GUEST
    assert box.run("cat note").stdout == "kept\n"
