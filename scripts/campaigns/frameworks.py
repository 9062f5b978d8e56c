"""Train with the callbacks for Transformers and Lightning on three peers, one of them late, in many settings.

    scripts/campaign frameworks

Each case requires identical weights, different batches, and the learning rates of a trainer without the callback.
Others give Transformers' and TRL's trainers different lengths, stops and best checkpoints, and require one model.
Those named fsdp, hsdp, loaded and sharded shard the model, and those named saves damage checkpoints.
"""

from scripts.rig.arguments import make_parser
from tests.integrations import matrix


def main() -> None:
    parser = make_parser("campaign frameworks", __doc__)
    parser.add_argument("--framework", choices=matrix.FRAMEWORKS, help="(default: both)")
    parser.add_argument("--cases", nargs="+", choices=matrix.CASES, default=matrix.CASES, help="(default: all)")
    arguments = parser.parse_args()
    matrix.run([arguments.framework] if arguments.framework else matrix.FRAMEWORKS, arguments.cases)


if __name__ == "__main__":
    main()
