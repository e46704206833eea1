from orchestrator import Drop, Request


def still_open(text, request: Request):
    return Drop("the ticket is closed") if request.prompt.get("status") == "closed" else text
