"""`POST /tokenize`: the ids that the engine would get for a request."""

from streamsvc.protocol.request import Json
from streamsvc.server.apis.interface import HttpRequest
from streamsvc.server.transport.http import Response, json_response


async def tokenize(request: HttpRequest) -> Response:
    pipeline = request.context.server.ready_pipeline()
    prompt = await pipeline.tokenize(await request.json())
    result: Json = {"count": len(prompt.ids), "tokens": prompt.ids}
    vocabulary = pipeline.codec.vocabulary

    def describe(ids: list[int]) -> Json:
        return {
            "token_strs": [vocabulary.show(id) for id in ids],
            "control": [id in vocabulary.control_ids for id in ids],
        }

    if prompt.request.return_token_strs:
        result |= await pipeline.run_in_thread(describe, prompt.ids)
    return json_response(result)
