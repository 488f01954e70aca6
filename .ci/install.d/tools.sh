# bubblewrap for the sandbox, and Mailpit as a real mail server.
if ! command -v bwrap >/dev/null; then
  apt-get install -y -qq bubblewrap >/dev/null || { apt-get update -qq && apt-get install -y -qq bubblewrap >/dev/null; }
fi
mailpit_home="${XDG_CACHE_HOME:-$HOME/.cache}/catherd-ci/mailpit"
if [ ! -x "$mailpit_home/bin/mailpit" ] && command -v micromamba >/dev/null; then
  micromamba create -q -y -p "$mailpit_home" -c conda-forge mailpit >/dev/null
fi
export PATH="$PATH:$mailpit_home/bin"
