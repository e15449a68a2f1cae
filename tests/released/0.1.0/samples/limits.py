from toolwire import ChatToolwire, Limits

ChatToolwire(model="my-model", limits=Limits(calls=8))
