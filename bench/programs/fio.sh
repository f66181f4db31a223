#!/bin/sh
# Writes, reads back and verifies a small file with the given engine, once for each of its main options.
engine=$1
case $engine in
io_uring) own='fixedbufs=1 registerfiles=1 nonvectored=0 force_async=2 sqthread_poll=1' ;;
libaio) own='userspace_reap=1,iodepth_batch_complete_min=0' ;;
esac
cd run || exit
set --
for options in direct=0 direct=1 bsrange=4k-64k iodepth_batch=8,iodepth_batch_complete_min=4 \
    rw=randrw,fsync=16 numjobs=2 thread=1,numjobs=2,verify_async=1 iomem=mmap $own; do
    # shellcheck disable=SC2046
    set -- "$@" --name="$options" --stonewall $(echo "--$options" | sed 's/,/ --/g')
done
fio --ioengine="$engine" --rw=randwrite --size=1M --iodepth=16 --direct=1 --verify=crc32c \
    --verify_fatal=1 --disk_util=0 --minimal "$@" > result
# Each job's name and error, and how much it has read and written.
cut -d ';' -f 3,5,6,47 result
