# shellcheck shell=bash
# check_example PLACE DIRECTORY: examples/paged, with its tensors on PLACE, resumes in a new process with
# another layout, and gives the output of a cold run.
check_example() {
    local paged=$WORK/build/examples/paged/paged url="$2/example-$1?size=64MiB" cold warm
    cold=$("$paged" "$2/cold-$1?size=64MiB" part-page 1000)
    "$paged" "$url" part-page 600 >/dev/null
    warm=$("$paged" "$url" page-part 1000)
    [ "$warm" = "$1: 0 blocks resident, 37 loaded, 25 prefilled, 0 evicted; output ${cold##* }" ] ||
        { say "examples/paged gave \"$warm\" after a cold \"$cold\""; return 1; }
}
