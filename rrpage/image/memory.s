# memcpy and its kin, without vector registers.
.text
.globl memcpy, memmove, memset, memcmp, bcmp

# `rep movsb` is slow to start, and most copies here are a few words.
memcpy:
    mov rax, rdi
    cmp rdx, 128
    ja 4f
    cmp rdx, 8
    jb 3f
    mov r8, [rsi + rdx - 8]
    lea r9, [rdi + rdx - 8]
2:  mov rcx, [rsi]
    mov [rdi], rcx
    add rsi, 8
    add rdi, 8
    cmp rdi, r9
    jb 2b
    mov [r9], r8
    ret
3:  test rdx, rdx
    jz 5f
    movzx ecx, byte ptr [rsi]
    mov [rdi], cl
    inc rsi
    inc rdi
    dec rdx
    jmp 3b
4:  mov rcx, rdx
    rep movsb
5:  ret

memmove:
    mov rax, rdi
    sub rax, rsi
    cmp rax, rdx
    jae memcpy
    mov rax, rdi
2:  movzx ecx, byte ptr [rsi + rdx - 1]
    mov [rdi + rdx - 1], cl
    dec rdx
    jnz 2b
    ret

memset:
    mov r8, rdi
    mov eax, esi
    mov rcx, rdx
    rep stosb
    mov rax, r8
    ret

memcmp:
bcmp:
    xor eax, eax
2:  test rdx, rdx
    jz 3f
    movzx eax, byte ptr [rdi]
    movzx ecx, byte ptr [rsi]
    inc rdi
    inc rsi
    dec rdx
    sub eax, ecx
    jz 2b
3:  ret
