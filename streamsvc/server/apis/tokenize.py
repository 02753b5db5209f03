"""`POST /tokenize`: the ids that the engine would get for a request."""

from streamsvc.protocol.request import Json
from streamsvc.server.apis.interface import HttpRequest
from streamsvc.server.transport.http import Response, json_response


async def tokenize(request: HttpRequest) -> Response:
    pipeline = request.context.server.ready_pipeline()
    prompt = await pipeline.tokenize(request.json())
    result: Json = {"count": len(prompt.ids), "tokens": prompt.ids}
    if prompt.request.return_token_strs:
        vocabulary = pipeline.codec.vocabulary
        result["token_strs"] = await pipeline.run_in_thread(
            lambda: [vocabulary.show(id) for id in prompt.ids]
        )
        result["control"] = [id in vocabulary.control_ids for id in prompt.ids]
    return json_response(result)
