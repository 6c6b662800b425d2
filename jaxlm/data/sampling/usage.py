"""What a run takes of a source, and what of the source is lost on the way."""

from typing import Any

from jaxlm.config.schema import Source
from jaxlm.data.sampling.examples import Examples, RandomExamples
from jaxlm.data.sampling.growth import Grown
from jaxlm.data.sampling.packing import PackedConversations
from jaxlm.data.sampling.samples import Samples, Windows


def usage_of(source: Source, samples: Samples | None, used: int) -> dict[str, Any]:
    usage: dict[str, Any] = {"name": source.name, "path": source.path, "samples": used}
    if isinstance(samples, Windows | PackedConversations | Grown):
        parts = samples.parts if isinstance(samples, Grown) else [samples]
        usage.update(tokens=sum(len(part.corpus) for part in parts), epochs=used / len(samples))
        manifests = [shard.manifest for part in parts for shard in part.corpus.shards if shard.manifest.get("skipped")]
        if manifests:
            usage.update(
                skipped=sum(manifest["skipped"] for manifest in manifests), first_skipped=manifests[0]["first_skipped"]
            )
        packed = [part for part in parts if isinstance(part, PackedConversations)]
        if packed:
            usage["conversations"] = sum(part.total for part in packed)
            usage["cut"] = sum(part.cut for part in packed)
            usage["dropped"] = sum(part.dropped for part in packed)
    if isinstance(samples, Examples) and not isinstance(samples, RandomExamples):
        usage.update(examples=len(samples), epochs=used / len(samples), remark=samples.remark)
    return usage


def describe(usage: dict[str, Any]) -> str:
    text = usage["path"]
    unit = next((unit for unit in ("tokens", "examples") if unit in usage), None)
    if unit:
        text += f", {usage[unit]:,} {unit}, {usage['epochs']:,.{2 if usage['epochs'] >= 0.1 else 4}f} epochs"
    if usage.get("remark"):
        text += f"; {usage['remark']}"
    if "unknown_because" in usage:
        text += f", epochs unknown: {usage['unknown_because']}"
    if "conversations" in usage:
        text += f"; {usage['cut']:,} of {usage['conversations']:,} conversations are cut at data.seq_len"
    if usage.get("dropped"):
        text += f", and {usage['dropped']:,} of those are left out, since the cut comes before the assistant speaks"
    if usage.get("skipped"):
        text += f"; {usage['skipped']:,} bad records were skipped (the first: {usage['first_skipped']})"
    return text
