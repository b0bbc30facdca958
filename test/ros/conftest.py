from functools import partial

import pytest


@pytest.fixture
def start_node(tmp_path):
    """`node_helpers.run_monitored_node`, with a log file for this test."""
    from node_helpers import run_monitored_node

    return partial(run_monitored_node, tmp_path / "node.log")
