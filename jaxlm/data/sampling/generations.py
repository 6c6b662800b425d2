"""Tells the shards that a run began with from those that were added later, wherever their names sort.

A run's history has a record for each identity that a source has had: the ids of the shards that came with it, and for
added ones the identity that they came `after`, and `since` how many samples.
"""

import collections
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxlm.base.errors import some
from jaxlm.config.schema import Source
from jaxlm.config.sources import training_sources
from jaxlm.data.formats.names import holds_tokens
from jaxlm.data.sampling.growth import Generation
from jaxlm.data.sampling.sources import ExampleSources, Sources
from jaxlm.data.store.corpus import Corpus
from jaxlm.data.store.indexed import Shard
from jaxlm.data.store.integrity import digest
from jaxlm.data.store.manifest import count_shards

Records = dict[str, dict[str, Any]]  # by identity

ID_LENGTH = 12
MOST_NAMED = 4


def shard_id(shard: Shard) -> str:
    return hashlib.sha256(shard.identity().encode()).hexdigest()[:ID_LENGTH]


def unnumbered(identity: str) -> str:
    """Without the number that tells apart two sources with the same tokens."""
    return identity.partition(".")[0]


def name_shards(shards: list[Shard]) -> str:
    named = some(str(shard.tokens.file.path) for shard in shards[:MOST_NAMED])
    return f"{named} and {len(shards) - MOST_NAMED:,} more" if len(shards) > MOST_NAMED else named


class Match(NamedTuple):
    """A source's shards, compared with those that had some identity."""

    generations: list[Generation]
    missing: int
    new: list[Shard]


class Generations:
    """Splits each of the `sources` into its generations. Make it before their samples."""

    def __init__(self, sources: Sources, records: Records) -> None:
        self.sources = sources
        self.records = dict(records)
        self.added = dict[str, str]()  # by the source's name: what it has gained at this start
        self.obstacles = dict[str, str]()  # likewise: why it cannot go on
        self.renamed = dict[str, str]()  # by its last identity: the name of each source that may now have another
        sources.check_names()
        sources.open_all()
        has_shards = not isinstance(sources, ExampleSources)
        self.sharded = [s for s in training_sources(sources.config) if has_shards and s.path != "synthetic"]
        self.shards = {source: sources.corpus(source).shards for source in self.sharded}
        self.ids = {source: list(map(shard_id, shards)) for source, shards in self.shards.items()}

    def lineage(self, identity: str) -> list[str]:
        identities = [identity]
        while "after" in self.records[identities[-1]]:
            identities.append(self.records[identities[-1]]["after"])
        return identities[::-1]

    def match(self, source: Source, identity: str) -> Match:
        shards = self.shards[source]
        places = collections.defaultdict(list)
        for place in reversed(range(len(shards))):
            places[self.ids[source][place]].append(place)
        generations = []
        missing = 0
        for each in self.lineage(identity):
            ids = self.records[each]["shards"].split()
            found = [shards[places[shard].pop()] for shard in ids if places[shard]]
            missing += len(ids) - len(found)
            generations.append(Generation(Corpus.whole(source.path, found), self.records[each].get("since", 0), each))
        left = sorted(place for each in places.values() for place in each)
        return Match(generations, missing, [shards[place] for place in left])

    def fits(self, source: Source, match: Match) -> bool:
        """Whether all of the shards are there, and `data.split` takes the same part of the first."""
        first = match.generations[0]
        if match.missing or (len(match.generations) > 1 and self.sources.config.data.order != "jaxlm"):
            return False
        return self.sources.part_of(source, first.corpus, held_out=False).identity() == first.identity

    def restore(self, identities: Mapping[str, str]) -> None:
        """Gives each source the shards that it had with that identity, and leaves out any that came later."""
        for source in self.sharded:
            identity = unnumbered(identities.get(source.name, ""))
            if identity in self.records:
                match = self.match(source, identity)
                if self.fits(source, match):
                    self.sources.divide(source, match.generations)

    def resume(self, known: Mapping[str, str], used: Mapping[str, int], obstacle: str | None = None) -> None:
        """`known` has each name's last identity, and `used` each identity's samples. An `obstacle` forbids growth."""
        stored = collections.Counter(map(unnumbered, {*known.values(), *used}))
        unchanged = {source: self.find_unchanged(source, known, sorted(stored)) for source in self.sharded}
        unclaimed = stored - collections.Counter(filter(None, unchanged.values()))
        for source in self.sharded:
            identity = known.get(source.name)
            if identity and unchanged[source] == unnumbered(identity):
                self.renamed[identity] = source.name
            elif identity and not unchanged[source] and unclaimed[unnumbered(identity)]:
                self.grow(source, identity, used.get(identity, 0), obstacle)
        # A source with the same tokens as one that has grown may get another number.
        grown = {unnumbered(known[name]) for name in self.added}
        self.renamed = {old: name for old, name in self.renamed.items() if unnumbered(old) in grown}

    def find_unchanged(self, source: Source, known: Mapping[str, str], identities: list[str]) -> str | None:
        """A source goes by its tokens, so it may have had another name."""
        for identity in (unnumbered(known.get(source.name, "")), *identities):
            if identity in self.records and self.count(identity) == len(self.shards[source]):
                match = self.match(source, identity)
                if self.fits(source, match):
                    self.sources.divide(source, match.generations)
                    return identity
        return None

    def count(self, identity: str) -> int:
        return sum(self.records[each]["shards"].count(" ") + 1 for each in self.lineage(identity))

    def grow(self, source: Source, identity: str, used: int, obstacle: str | None) -> None:
        before = unnumbered(identity)
        match = self.match(source, before) if before in self.records else None
        obstacle = self.find_obstacle(source, match) or (obstacle if match and match.new else None)
        if obstacle:
            self.obstacles[source.name] = obstacle
        if obstacle or not (match and match.new and self.fits(source, match)):
            return
        since = max(used, match.generations[-1].since)  # a rollback may have gone back past the last generation
        record = dict(after=before, since=since, shards=" ".join(map(shard_id, match.new)))
        corpus = Corpus.whole(source.path, match.new)
        self.records[digest(record)] = record
        self.sources.divide(source, [*match.generations, Generation(corpus, since, digest(record))])
        self.renamed[identity] = source.name
        self.added[source.name] = (
            f"{source.path} has gained {count_shards(len(match.new))}, with {len(corpus):,} tokens: "
            f"{name_shards(match.new)}"
        )

    def find_obstacle(self, source: Source, match: Match | None) -> str | None:
        order = self.sources.config.data.order
        if not holds_tokens(self.sources.files(source)[0]):
            return "Raw files cannot be added to a source, but shards from jaxlm prepare can."
        if match is None:
            return "The checkpoint lists no shards, so none can be added until the run has saved again."
        if match.missing:
            total = count_shards(self.count(match.generations[-1].identity))
            unknown = f" It does not know {name_shards(match.new)}." if match.new else ""
            return f"The run cannot find {match.missing:,} of its {total} unchanged.{unknown}"
        if match.new and order != "jaxlm":
            return f"data.order ({order}) shuffles the whole run at its start, so no shard can be added."
        return None

    def explain(self, name: str) -> str:
        """Why that source's change is not a growth, as far as is known."""
        if isinstance(self.sources, ExampleSources):
            return "Nothing can be added to a source of this objective."
        return self.obstacles.get(name, "")

    def record(self, identities: Mapping[str, str]) -> Records:
        """For the run's history."""
        new = {unnumbered(identities[source.name]): {"shards": " ".join(self.ids[source])} for source in self.sharded}
        return new | self.records
