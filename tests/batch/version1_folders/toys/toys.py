def pack(text, greeting, api_key):
    with open("calls.log", "a") as log:
        print(text, file=log)
    return {"said": f"{greeting} {text}", "file": text.encode()}
