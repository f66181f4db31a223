# Runs each named stressor briefly, with little memory and small files, and prints its exit status.
cd run
for stressor; do
    case $stressor in
    madvise | memfd | mmap | mremap | msync | pagemove | shm | shm-sysv | vm | vm-rw | \
        malloc | copy-file | fallocate | fiemap | hdd | iomix | readahead | revio | sync-file)
        size=--$stressor-bytes=4M ;;
    *) size= ;;
    esac
    stress-ng --"$stressor" 1 --"$stressor"-ops 20 $size --timeout 1 --verify >&2
    echo "$stressor: $?"
done
