"""The entry points of the nodes' processes."""

import sys
from pkgutil import resolve_name

from feature_frontend.errors import EngineError, InputError
from feature_frontend.ros import require_ros
from feature_frontend.ros.dds import set_fastdds_profile
from feature_frontend.utils.allocator import use_single_arena
from feature_frontend.utils.threads import limit_library_threads


def main(node_class_name: str = "feature_frontend.ros.node:FrontendNode") -> None:
    """Run a node. Its class is imported only after the libraries have been configured."""
    limit_library_threads()
    use_single_arena()
    set_fastdds_profile()
    try:
        require_ros()
        from feature_frontend.ros.base_node import run_node

        run_node(resolve_name(node_class_name), sys.argv)
    except (InputError, EngineError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
