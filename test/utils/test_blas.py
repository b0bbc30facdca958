import numpy  # noqa: F401  Loads BLAS.
from threadpoolctl import threadpool_info, threadpool_limits

from feature_frontend.utils import blas


def get_thread_counts():
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}


def test_outermost_block_restores_the_thread_count():
    blas._find_libraries.cache_clear()  # Other tests may have loaded another BLAS since.
    with threadpool_limits(2, "blas"):
        original_counts = get_thread_counts()
        with blas.single_threaded():
            assert blas.single_threaded()(get_thread_counts)() == {1}
            assert get_thread_counts() == {1}
        assert get_thread_counts() == original_counts and 2 in original_counts
