def say(row):
    return "answer"
