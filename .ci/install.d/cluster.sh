# The servers of a cluster, and the programs that check deploy/. With these, no test of the cluster may skip.
if ! dpkg -s postgresql rabbitmq-server redis-server openssl >/dev/null 2>&1; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq -y postgresql rabbitmq-server redis-server openssl >/dev/null
fi

cluster_cache="${XDG_CACHE_HOME:-$HOME/.cache}/catherd-ci"
[ -x "$cluster_cache/cluster/bin/helm" ] ||
  micromamba create -q -y -p "$cluster_cache/cluster" -c conda-forge vault docker-compose kubernetes-helm
[ -x "$cluster_cache/rabbitmq4/bin/rabbitmq-server" ] ||
  micromamba create -q -y -p "$cluster_cache/rabbitmq4" -c conda-forge 'rabbitmq-server>=4'

export PATH="$PATH:$cluster_cache/cluster/bin" RABBITMQ_4_PREFIX="$cluster_cache/rabbitmq4" CLUSTER_TESTS_REQUIRED=1
