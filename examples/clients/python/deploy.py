"""Deploys manifests as an app, and watches until it is complete.

It reads WINDROSE_SERVER, WINDROSE_TOKEN and, if the gateway's CA is private, WINDROSE_CA.
"""

import argparse
import os
import sys
from pathlib import Path

import grpc
from windrose.v1 import deploy_pb2, rollout_pb2_grpc, status_pb2, status_pb2_grpc

DEADLINE_SECONDS = 600
HOPELESS = (
    status_pb2.ROLLOUT_STATE_FAILED,
    status_pb2.ROLLOUT_STATE_ABORTED,
    status_pb2.ROLLOUT_STATE_DELETING,
)


def connect(server: str, token: str, ca: str | None) -> grpc.Channel:
    tls = grpc.ssl_channel_credentials(Path(ca).read_bytes() if ca else None)
    bearer = grpc.access_token_call_credentials(token)
    return grpc.secure_channel(server, grpc.composite_channel_credentials(tls, bearer))


def watch(channel: grpc.Channel, namespace: str, rollout: str) -> bool:
    """Prints a rollout's progress until it ends, and returns whether it is complete."""
    service = status_pb2_grpc.StatusServiceStub(channel)
    request = status_pb2.WatchRolloutStatusRequest(namespace=namespace, name=rollout)
    for answer in service.WatchRolloutStatus(request, timeout=DEADLINE_SECONDS):
        status = answer.status
        print(f"{rollout}: {status.succeeded_count}/{status.cluster_count} healthy")
        if status.state == status_pb2.ROLLOUT_STATE_COMPLETE:
            return True
        if status.state in HOPELESS:
            # The message comes from a cluster, and repr keeps it from acting on the terminal.
            print(f"{rollout}: {status.message!r}", file=sys.stderr)
            break
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--selector", help="the clusters' labels, such as env=prod")
    parser.add_argument("--namespace", default="default")
    args = parser.parse_args()
    server, token = os.environ.get("WINDROSE_SERVER"), os.environ.get("WINDROSE_TOKEN")
    if not server or not token:
        parser.error("set WINDROSE_SERVER and WINDROSE_TOKEN")

    files = [
        deploy_pb2.ManifestFile(name=str(path), content=path.read_text("utf-8"))
        for path in args.files
    ]
    request = deploy_pb2.DeployRequest(
        namespace=args.namespace, name=args.name, files=files, selector=args.selector
    )
    with connect(server, token, os.environ.get("WINDROSE_CA")) as channel:
        service = rollout_pb2_grpc.RolloutServiceStub(channel)
        answer = service.Deploy(request, timeout=DEADLINE_SECONDS)
        print(f"{args.name} is stored, trace {answer.trace_id}")
        if not all(watch(channel, args.namespace, it) for it in answer.rollouts):
            sys.exit(1)
    print(f"{args.name} is complete")


if __name__ == "__main__":
    try:
        main()
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()!r}")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(str(error))
