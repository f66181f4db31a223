# Runs each named stressor briefly, with little memory and small files, and prints its exit status.
cd run
for stressor; do
    case $stressor in
    memfd | mmap | mremap | msync | pagemove | shm | shm-sysv | vm | vm-rw | \
        malloc | fallocate | fiemap | hdd | iomix | readahead | revio | sync-file)
        size=--$stressor-bytes=4M ;;
    *) size= ;;
    esac
    stress-ng --"$stressor" 1 --"$stressor"-ops 20 $size --timeout 1 --verify >&2
    status=$?
    echo "$stressor: $status"
    # 3 and 4 mean that this machine or this user lacks what it needs.
    case $status in 0 | 3 | 4) ;; *) exit 1 ;; esac
done
