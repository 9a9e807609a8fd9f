"""Run a job file on SLURM through dask-jobqueue: ``python deploy/slurm.py JOB.toml --jobs 20``."""

import argparse
import sys

from dask_jobqueue import SLURMCluster
from distributed import Client

import wsi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("job")
parser.add_argument("--jobs", type=int, default=4, help="SLURM jobs to submit")
parser.add_argument("--cores", type=int, default=8, help="workers per SLURM job")
parser.add_argument("--queue")
parser.add_argument("--walltime", default="04:00:00")
parser.add_argument(
    "--interface", required=True, help="the network interface of the nodes, such as ib0"
)
arguments = parser.parse_args()

with (
    SLURMCluster(
        queue=arguments.queue,
        cores=arguments.cores,
        processes=arguments.cores,
        memory=f"{2 * arguments.cores}GB",
        walltime=arguments.walltime,
        interface=arguments.interface,
        # Temporary certificates, passed to the workers as owner-only files in this directory.
        security=True,
        shared_temp_directory=".",
        scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--no-dashboard"],
    ) as cluster,
    Client(cluster) as client,
):
    # Adaptive scaling replaces the jobs that reach their wall time.
    cluster.adapt(minimum_jobs=arguments.jobs, maximum_jobs=arguments.jobs)
    results = wsi.run(arguments.job, client=client)
sys.exit(bool(results.failed))
