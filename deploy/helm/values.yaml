# The image that deploy/Dockerfile made of your team.
image: ""

# A Secret with a key for each variable, such as CATHERD_STORE, CATHERD_BROKER, CATHERD_ADMIN_KEY and the models' keys.
# It is mounted as files, and never enters the environment.
secret: catherd
env:
  CATHERD_LOG: json

# A ReadWriteMany claim for the files that users send as sources. Without one, workers cannot read them.
uploadsClaim: ""

resources:
  requests: {cpu: 500m, memory: 512Mi}
  limits: {memory: 2Gi}

server:
  replicas: 2

# Each entry is a Deployment. With `agents`, it takes only their tasks, so that they scale by themselves.
workers:
  all:
    agents: []
    slots: 64
    replicas: 2
    # Set `maxReplicas` to scale on `cpu` (percent), on `backlog` (queued tasks for each worker), or on both.
    # `backlog` needs catherd_agent_tasks as an external metric, as prometheus-adapter can serve it.
    maxReplicas: 0
    cpu: 70
    backlog: 0

# Shares of new runs, by contract and agent, set at each install and upgrade: {answer: {stable: 90, canary: 10}}.
# An empty entry, such as {answer: {}}, sends everything back to the contract's first agent.
weights: {}
