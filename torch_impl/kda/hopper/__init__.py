"""CUDA kernels that each fuse several of the Triton ones, for the heads of real models on Hopper."""

from .clusters import CLUSTERS, Cluster, all_run_at_once
from .launch import forward, grad_keys, grad_keys_solves, prepare, relay, scans
from .refusals import forward_refusal, fp32_scans_refusal, scans_refusal, segments_refusal
from .segments import narrow_segments_refusal, narrow_segments_save_time, segment_states, segmented, segments_save_time

__all__ = [
    "CLUSTERS", "Cluster", "all_run_at_once", "forward", "forward_refusal", "fp32_scans_refusal",
    "grad_keys", "grad_keys_solves", "narrow_segments_refusal", "narrow_segments_save_time", "prepare", "relay",
    "scans", "scans_refusal", "segment_states", "segmented", "segments_refusal", "segments_save_time",
]  # fmt: skip
