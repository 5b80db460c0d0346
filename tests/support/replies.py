"""A reply from its chunks, as a client builds it and as recovery does."""

from perdure.core.codecs.draft import Draft
from perdure.core.state.chunks import Reply


def displayed(codec, chunks):
    """What a client that has applied these chunks shows. Nothing is mended on the way."""
    draft = Draft()
    codec.fold(draft, chunks)
    return draft.partial()


def recovered(codec, bodies):
    """What recovery makes of a stored row that holds these encoded chunks."""
    reply = Reply(codec)
    reply.read(0, b"\n".join(bodies))
    return reply.draft().partial()
